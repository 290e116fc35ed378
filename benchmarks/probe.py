"""The probe's whole sweep beside scikit-learn fitting the same strengths one by one.

    python benchmarks/probe.py FOLDER/unbroken FOLDER

FOLDER is that of benchmarks/fashion_mnist.py. Both sides get the same features and one thread, and
scikit-learn the CLIP paper's settings. Times are CPU seconds. Ours includes judging each fit, and
the final refit.
"""

import argparse
import time
import warnings

import torch
from fashion_features import embed
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.probe.labelled import Labelled
from hvdclip.evaluation.probe.logistic import sweep
from hvdclip.evaluation.probe.regression import Regression
from hvdclip.evaluation.probe.splitting import split_rows

CPU = torch.device("cpu")


def peer(data, strength):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        classifier = LogisticRegression(C=1 / strength, max_iter=1000)
        return classifier.fit(data.vectors.numpy(), data.targets.numpy())


def compare(whole, test):
    fitted, held = split_rows(whole.targets, shots=None, hold_out=True, seed=0)
    train, val = whole[fitted], whole[held]
    start = time.process_time()
    best = sweep(SharedWork(), "benchmark", train, val, 10, CPU)
    weights = Regression(whole, 10, CPU).fit(best.strength, best.weights).float()
    ours, theirs = time.process_time() - start, 0.0
    for strength, accuracy in best.accuracies.items():
        start = time.process_time()
        classifier = peer(train, strength)
        theirs += time.process_time() - start
        score = classifier.score(val.vectors.numpy(), val.targets.numpy())
        print(f"strength {strength:8.3g}: validation {accuracy:.2%}, scikit-learn {score:.2%}")
    predictions = (test.vectors @ weights[:, :-1].T + weights[:, -1]).argmax(1)
    accuracy = (predictions == test.targets).double().mean()
    score = peer(whole, best.strength).score(test.vectors.numpy(), test.targets.numpy())
    print(f"test at strength {best.strength:.3g}: {accuracy:.2%}, scikit-learn {score:.2%}")
    print(f"sweep {ours:.1f} s, scikit-learn {theirs:.1f} s: {ours / theirs:.2f} of its time")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--samples", type=int, default=60_000, help="of the training set")
    options = parser.parse_args()
    arrays = [embed(options.model, options.folder, x, "pooled") for x in ("train", "test")]
    torch.set_num_threads(1)
    with threadpool_limits(1):
        whole, test = (Labelled(x["features"], x["labels"]) for x in arrays)
        compare(whole[torch.arange(options.samples)], test)


if __name__ == "__main__":
    main()
