"""The work that both sides of `tables.py` do. It runs in TensorFlow's environment too, so it imports neither side."""

import os

import pandas as pd

NAMES = "age workclass fnlwgt education education_num marital_status occupation relationship race sex capital_gain"
NAMES = [*NAMES.split(), "capital_loss", "hours_per_week", "native_country", "income"]
NUMBERS = ["age", "education_num", "capital_gain", "capital_loss", "hours_per_week"]
CATEGORIES = ["workclass", "education", "marital_status", "relationship", "race", "sex"]
HASHED = ["occupation", "native_country"]
WARM_UP = 20


def path():
    return f"{os.environ['MILEPOST_DATA']}/adult/adult.data"


def read():
    rows = pd.read_csv(path(), names=NAMES, skipinitialspace=True)
    features = {key: ((rows[key] - rows[key].mean()) / rows[key].std()).to_numpy("float32") for key in NUMBERS}
    features |= {key: rows[key].to_numpy(object) for key in CATEGORIES + HASHED}
    return features, (rows["income"] == ">50K").to_numpy("int64")


def columns(fc, features):
    """`fc` is either side's `feature_column`."""
    words = [fc.categorical_column_with_vocabulary_list(key, sorted(set(features[key]))) for key in CATEGORIES]
    hashed = [fc.embedding_column(fc.categorical_column_with_hash_bucket(key, 1000), 8) for key in HASHED]
    return [*map(fc.numeric_column, NUMBERS), *map(fc.indicator_column, words), *hashed]


def pace(times):
    """Seconds for a step, without the first few, and so without building the graph or encoding the table."""
    return (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)
