"""The two protobuf messages that TF Object Detection's data uses, described here so that TensorFlow is not needed."""

import functools
from typing import Any

_SCHEMA = {
    "BytesList": ["repeated bytes value 1"],
    "FloatList": ["repeated float value 1"],
    "Int64List": ["repeated int64 value 1"],
    "Feature": [
        "optional BytesList bytes_list 1",
        "optional FloatList float_list 2",
        "optional Int64List int64_list 3",
    ],
    "NamedFeature": ["optional bytes key 1", "optional Feature value 2"],  # A map is stored as a list of pairs.
    "Features": ["repeated NamedFeature feature 1"],
    "Example": ["optional Features features 1"],
    "Item": ["optional string name 1", "optional int64 id 2", "optional string display_name 3"],
    "LabelMap": ["repeated Item item 1"],
}


def message(name: str) -> Any:
    """A new, empty `Example` or `LabelMap`."""
    return _classes()[f"milepost.{name}"]()


@functools.cache
def _classes() -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="milepost_detection.proto", package="milepost")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _SCHEMA.items():
        described = file.message_type.add(name=name)
        for label, kind, key, tag in map(str.split, fields):
            field = described.field.add(name=key, number=int(tag), label=getattr(kinds, f"LABEL_{label.upper()}"))
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".milepost.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])
