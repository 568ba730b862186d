"""E2E with GPT-2: SplitLoRA's setting, cut down to what two cores do in an hour.

python benchmarks/text_e2e.py
"""

import os
import sys
import tempfile
from contextlib import chdir
from itertools import zip_longest
from pathlib import Path

import pandas as pd
import sacrebleu
from _common import data_folder, print_table, scored

import fslkit
from fslkit.settings import read_toml
from fslkit.text.overlap import overlap

SWEEP = Path(__file__).parents[1] / "notebooks" / "sweeps" / "splitlora.toml"
# Two averagings, 100 steps apart. Short epochs let the rate fall smoothly.
SHORT = {"local_steps": 20, "rho": 5, "epochs": 10, "validate_every": 10, "num_beams": 1}
ROWS = {
    "central": {"method": "central"},
    "split": {},
    # Each client's blocks take a third as many steps as the server's, which a short run shows.
    "split, faster clients": {"client_lr": 6e-4, "rho": 1},
}
# With no ban on repeats: transformers would apply it to the prompt, whose names must be copied.
BEAMS = {"num_beams": 10, "length_penalty": 0.8}
SEARCHED = ("central, beams", "split, beams")


def row(name, references):
    settings = read_toml(SWEEP)["settings"] | SHORT | {"data": "e2e", "test_prompts": 0}
    run = scored(**settings | ROWS[name.removesuffix(", beams")])
    decoding = BEAMS if name in SEARCHED else {}
    texts = fslkit.predict(run, list(references.index), **decoding)["prediction"].tolist()
    found = overlap(texts, references.tolist())
    columns = list(zip_longest(*references))
    print(name, found, file=sys.stderr, flush=True)
    return {
        "run": name,
        "examples": f"{run.summary['windows']:,}",
        "BLEU": f"{found['bleu']:.1f}",
        "BLEU, in lower case": f"{sacrebleu.corpus_bleu(texts, columns, lowercase=True).score:.1f}",
        "ROUGE-L": f"{found['rouge_l']:.1f}",
    }


if __name__ == "__main__":
    source = data_folder("e2e").resolve()
    test = pd.read_csv(source / "testset_w_refs.csv.gz")
    references = test.groupby("mr", sort=False)["ref"].agg(lambda own: list(dict.fromkeys(own)))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        # The run's own test is a token one: the perplexity of every reference would take too long.
        os.mkdir("e2e")
        pd.read_csv(source / "trainset.csv.gz").to_csv("e2e/train.csv", index=False)
        test.head(8).to_csv("e2e/test.csv", index=False)
        print_table([row(name, references) for name in sys.argv[1:] or [*ROWS, *SEARCHED]])
