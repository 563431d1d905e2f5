"""Guess which package of the standard library a docstring comes from.

A bag-of-words classifier: the mean of the words' embeddings, then a linear layer. The table is
trained with sparse gradients, so a step touches only the words in its batch.
"""

import argparse
import ast
import re
import sysconfig
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from rich.progress import track

import demitasse as dm

PACKAGES = (
    "asyncio", "collections", "concurrent", "email", "http", "importlib",
    "logging", "multiprocessing", "unittest", "urllib", "xml",
)  # fmt: skip
WIDTH, BATCH = 32, 32


def read_docstrings():
    """Each distinct docstring as a tuple of words, with the number of its package."""
    library, found = Path(sysconfig.get_path("stdlib")), {}
    for label, package in enumerate(PACKAGES):
        for file in sorted((library / package).rglob("*.py")):
            if "test" in file.relative_to(library).parts:
                continue
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(file.read_bytes())
            for node in ast.walk(tree):
                if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    words = tuple(re.findall("[a-z]+", (ast.get_docstring(node) or "").lower()))
                    if len(words) >= 5:
                        found.setdefault(words, label)
    return list(found), np.array(list(found.values()))


def as_bags(texts, chosen):
    """The words of some texts, end to end, and the length of each."""
    return np.concatenate([texts[i] for i in chosen]), [len(texts[i]) for i in chosen]


def train(texts, labels, rows, vocabulary_size, epochs, rng):
    table = rng.normal(0, 0.01, (vocabulary_size, WIDTH)).astype(np.float32)
    dense = rng.normal(0, 0.3, (WIDTH, len(PACKAGES))).astype(np.float32)
    table_moment, dense_moment = np.zeros(vocabulary_size, np.float32), np.zeros_like(dense)
    batches = [
        batch
        for _ in range(epochs)
        for batch in np.array_split(rng.permutation(rows), len(rows) // BATCH)
    ]
    for batch in track(batches, "Training"):
        words, lengths = as_bags(texts, batch)
        hidden, pullback = dm.vjp(
            dm.embedding_bag, table, words, "mean", lengths=lengths, sparse_grad=True
        )
        # The gradient of the cross-entropy is the softmax, less 1 at the right label.
        error = dm.segment_softmax(hidden @ dense, lengths=[len(PACKAGES)], axis=1)
        error[np.arange(len(batch)), labels[batch]] -= 1
        dm.optim.rowwise_adagrad(table, pullback(error @ dense.T)["table"], table_moment, lr=0.1)
        dm.optim.adagrad(dense, hidden.T @ error, dense_moment, lr=0.1)
    return table, dense


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    epochs = parser.parse_args().epochs

    rng, (docstrings, labels) = np.random.default_rng(0), read_docstrings()
    held_out, seen = np.split(rng.permutation(len(labels)), [len(labels) // 5])
    # Words that training never sees get the index -1, which `padding_idx` skips.
    vocabulary = {w: n for n, w in enumerate(Counter(w for i in seen for w in docstrings[i]))}
    texts = [np.array([vocabulary.get(word, -1) for word in words]) for words in docstrings]
    print(f"{len(texts):,} docstrings from {len(PACKAGES)} packages, {len(vocabulary):,} words")

    start = time.perf_counter()
    table, dense = train(texts, labels, seen, len(vocabulary), epochs, rng)
    seconds = time.perf_counter() - start

    words, lengths = as_bags(texts, held_out)
    hidden = dm.embedding_bag(table, words, "mean", lengths=lengths, padding_idx=-1)
    accuracy = np.mean((hidden @ dense).argmax(1) == labels[held_out])
    baseline = np.mean(labels[held_out] == np.bincount(labels[seen]).argmax())
    print(f"Held-out accuracy: {accuracy:.1%} (majority baseline: {baseline:.1%})")
    print(f"Trained in {seconds:.1f} s, compiling included")
    print(f"CPU target: {dm.cpu_target()}, threads: {dm.get_num_threads()}")


if __name__ == "__main__":
    main()
