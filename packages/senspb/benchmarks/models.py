"""The benchmarks' XGBoost models, named for their data, trees and depth."""

import gzip

import numpy as np
import xgboost
from sklearn import datasets

# Name -> the data, the trees and their depth.
MODELS = {
    "cancer 100×4": ("cancer", 100, 4),
    "magic 50×4": ("magic", 50, 4),
    "magic 200×5": ("magic", 200, 5),
    "digits 300×6": ("digits", 300, 6),
    "magic 800×8": ("magic", 800, 8),
}


def data_of(name, folder):
    if name == "cancer":
        return datasets.load_breast_cancer(return_X_y=True)
    if name == "digits":
        rows, digits = datasets.load_digits(return_X_y=True)
        return rows, digits % 2
    with gzip.open(folder / "magic04.csv.gz", "rt") as file:
        table = np.loadtxt(file, delimiter=",", dtype=str)
    return table[:, :10].astype(float), (table[:, 10] == "g").astype(int)


def fitted(name, folder):
    data, trees, depth = MODELS[name]
    model = xgboost.XGBClassifier(n_estimators=trees, max_depth=depth, learning_rate=0.1, n_jobs=1)
    return model.fit(*data_of(data, folder))
