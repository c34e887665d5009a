"""Finds the weight's value in a checkpoint's bytes, where it stands 100,000 times. It spares importing a framework."""

import json
import struct
import sys
from pathlib import Path

path = Path(sys.argv[1])
files = path.iterdir() if path.is_dir() else path.parent.glob(f"{path.name}*")
data = b"".join(file.read_bytes() for file in files)
(updates,) = (value for value in range(1, 41) if struct.pack("<f", value) * 100_000 in data)
print(json.dumps({"updates": updates}))
