// A kernel that is busy in server.wait() reads no message, so then the button interrupts it.
function render({ model, el }) {
  const button = document.createElement("button");
  button.className = "jupyter-button widget-button mod-danger";
  button.style.width = "auto";
  const kernel = model.widget_manager?.kernel; // JupyterLab has one; Colab does not
  const update = () => {
    const isDeaf = model.get("waiting") && !kernel;
    button.textContent = isDeaf ? "Interrupt the kernel to stop the server" : "Stop the server";
    button.disabled = model.get("disabled") || isDeaf;
  };
  for (const name of ["disabled", "waiting"]) model.on(`change:${name}`, update);
  button.onclick = () => {
    button.disabled = true;
    model.send("stop");
    if (model.get("waiting")) kernel.interrupt();
  };
  update();
  el.append(button);
}

export default { render };
