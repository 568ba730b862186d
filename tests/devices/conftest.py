"""The device under test: CUDA or mps where there is one, and otherwise a pretend card."""

import os
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

CHOSEN = os.environ.get("FSLKIT_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else "")
if CHOSEN == "pretend":
    CARD = runpy.run_path(str(Path(__file__).with_name("pretend_card.py")))
    CARD["install"]()
# A pretend card cannot be taken out of a process again, so test_pretending.py gives it its own.
collect_ignore = ["test_pretending.py" if CHOSEN else "test_against_the_cpu.py"]


@pytest.fixture
def device():
    return CHOSEN


@pytest.fixture
def waits(device):
    """A function that runs an action, and says how often the host had to wait for the device."""

    def on_the_pretend_card(action):
        CARD["reads"].clear()
        action()
        return len(CARD["reads"])

    def on_cuda(action):
        with torch.profiler.profile() as profile:
            action()
        return sum("Memcpy DtoH" in event.name for event in profile.events())

    if device not in ("pretend", "cuda"):
        pytest.skip(f"nothing counts the reads of {device}")
    return on_cuda if device == "cuda" else on_the_pretend_card


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders of tiny models with random weights that read bytes, so that nothing is downloaded."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("bert", "gpt2", "llama", "whisper")}
    special = ["<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"]
    vocabulary = {piece: n for n, piece in enumerate([*sorted(ByteLevel.alphabet()), *special])}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 256)
    sizes = {"vocab_size": len(vocabulary), "hidden_size": 16, "num_hidden_layers": 2} | ends
    sizes |= {"num_attention_heads": 2, "intermediate_size": 16, "initializer_range": 0.2}
    torch.manual_seed(0)
    for name in ("bert", "gpt2", "llama"):
        head = transformers.AutoModel if name == "bert" else transformers.AutoModelForCausalLM
        head.from_config(transformers.AutoConfig.for_model(name, **sizes)).save_pretrained(
            folders[name]
        )
        transformers.GPT2Tokenizer(vocabulary, [], pad_token=special[0]).save_pretrained(
            folders[name]
        )
    layers = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary),
        d_model=8,
        max_source_positions=400,
        max_target_positions=128,
        decoder_start_token_id=257,
        begin_suppress_tokens=None,
        **ends,
        **{f"{part}_{key}": layers[key] for key in layers for part in ("encoder", "decoder")},
    )
    whisper = transformers.WhisperForConditionalGeneration(config)
    whisper.generation_config.max_length = 6
    whisper.save_pretrained(folders["whisper"])
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=special[1:])
    extractor = transformers.WhisperFeatureExtractor(chunk_length=8)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folders["whisper"])
    return {name: str(folder) for name, folder in folders.items()}
