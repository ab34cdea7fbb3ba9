"""The linear baselines of docs/labels.md, on the text and the noise that `eval.py` gives our models.

python benchmarks/linear_labels.py TRAIN TEST --label-column category
python benchmarks/linear_labels.py TRAIN TEST --label-column tags --tagged
"""

import argparse
import json
import tempfile
from pathlib import Path

from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from blt.data.build import StoreBuilder
from blt.data.config import Source
from blt.data.labels import words_of
from blt.evaluation.noise import Noise


def features(words):
    """Each word, its start, endings and case, and its neighbours."""
    around = ["", *(each.lower() for each in words), ""]
    for index, word in enumerate(words):
        endings = {f"ending {size}": word[-size:].lower() for size in (1, 2, 3)}
        shape = {"title": word.istitle(), "upper": word.isupper(), "digit": any(map(str.isdigit, word))}
        near = dict(zip(("before", "word", "after"), around[index : index + 3], strict=True))
        yield {"start": word[:2].lower()} | endings | shape | near


def examples(documents, tagged):
    texts = [[word.decode(errors="replace") for word in words_of(each)] for each in documents]
    inputs = [item for words in texts for item in (features(words) if tagged else words)]
    return inputs, [label.name for each in documents for label in each.labels]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--label-column", required=True)
    parser.add_argument("--tagged", action="store_true")
    arguments = parser.parse_args()
    tagged = arguments.tagged
    with tempfile.TemporaryDirectory() as cache:
        train, test = (
            list(
                StoreBuilder(Path(cache))
                .whole(Source(path, label_column=arguments.label_column, tagged=tagged))
                .documents()
            )
            for path in (arguments.train, arguments.test)
        )
        vectors = (
            FeatureHasher(2**22)
            if tagged
            else TfidfVectorizer(analyzer="char", ngram_range=(2, 5), sublinear_tf=True)
        )
        model = make_pipeline(vectors, LinearSVC(random_state=0)).fit(*examples(train, tagged))
        sets = {"clean": test} | {name: [*map(Noise(name).document, test)] for name in ("drop", "repeat")}
        print(json.dumps({name: model.score(*examples(each, tagged)) for name, each in sets.items()}))


if __name__ == "__main__":
    main()
