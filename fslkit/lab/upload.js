// Jupyter drops a message of over 10 MB without a word, so a file is sent in pieces.
const PIECE = 4_000_000;

function render({ model, el }) {
  const chooser = document.createElement("input");
  Object.assign(chooser, { type: "file", multiple: true, accept: model.get("accept") });
  chooser.hidden = true;
  const button = document.createElement("button");
  Object.assign(button, { className: "jupyter-button widget-button", textContent: "Upload" });
  button.onclick = () => chooser.click();
  const status = document.createElement("span");
  status.setAttribute("role", "status");
  el.append(chooser, button, " ", status);

  // The kernel answers each message, with "" or with what went wrong.
  let answered = () => {};
  model.on("msg:custom", (problem) => answered(problem));
  const send = (message, buffers = []) =>
    new Promise((resolve, reject) => {
      answered = (problem) => (problem ? reject(problem) : resolve());
      model.send(message, undefined, buffers);
    });

  model.on("change:replaced", () => (status.textContent = "")); // a typed path took its place

  chooser.onchange = async () => {
    const files = [...chooser.files];
    if (!files.length) return;
    button.disabled = true;
    try {
      status.textContent = "Waiting for the kernel";
      await send({ step: "start" });
      for (const file of files) {
        for (let start = 0; start === 0 || start < file.size; start += PIECE) {
          status.textContent = `${file.name}: ${Math.round((100 * start) / (file.size || 1))}%`;
          const piece = await file.slice(start, start + PIECE).arrayBuffer();
          await send({ step: "piece", name: file.name }, [piece]);
        }
      }
      await send({ step: "end" });
      status.textContent = `Uploaded ${files.map((file) => file.name).join(", ")}`;
    } catch (problem) {
      status.textContent = `The upload failed: ${problem}. Type the file's path in the box.`;
    }
    chooser.value = ""; // so that the same file can be chosen again once it is mended
    button.disabled = false;
  };
}

export default { render };
