"""A DNNClassifier over feature columns. It needs pandas, and the files that adult.yaml describes."""

import os

import pandas as pd

import milepost as mp
from milepost import feature_column as fc

NAMES = "age workclass fnlwgt education education_num marital_status occupation relationship race sex capital_gain"
NAMES = [*NAMES.split(), "capital_loss", "hours_per_week", "native_country", "income"]


def read(file):
    path = f"{os.environ['MILEPOST_DATA']}/adult/{file}"
    rows = pd.read_csv(path, names=NAMES, skipinitialspace=True, na_values="?", comment="|")
    return rows, rows.pop("income").str.rstrip(".")


def experiment():
    train, _ = read("adult.data")
    numbers = ["age", "education_num", "capital_gain", "capital_loss", "hours_per_week"]
    categories = ["workclass", "education", "marital_status", "relationship", "race", "sex"]
    columns = [fc.numeric_column(key, mean=train[key].mean(), std=train[key].std()) for key in numbers]
    for key in categories:
        words = sorted(train[key].dropna().unique())
        columns.append(fc.indicator_column(fc.categorical_column_with_vocabulary_list(key, words)))
    for key in ("occupation", "native_country"):
        columns.append(fc.embedding_column(fc.categorical_column_with_hash_bucket(key, 1000), dimension=8))
    columns.append(fc.bucketized_column(fc.numeric_column("age"), range(20, 70, 5)))
    columns.append(fc.bucketized_column(fc.numeric_column("capital_gain"), [1, 3000, 4000, 5000, 7000, 10000]))
    estimator = mp.DNNClassifier(
        feature_columns=columns,
        hidden_units=[1024, 512, 256],
        label_vocabulary=["<=50K", ">50K"],
        config=mp.RunConfig("runs/adult-dnn", save_checkpoints_steps=500),
    )
    return (
        estimator,
        mp.TrainSpec(lambda: read("adult.data"), max_steps=2000),
        mp.EvalSpec(lambda: read("adult.test"), name="test", exporters=mp.FinalExporter()),
    )


if __name__ == "__main__":
    print(*mp.train_and_evaluate(*experiment()))
