"""Seeded damage to a file: to its bytes, its words, its lines, or the values of its JSON."""

import json
import re

_VALUES = [
    *(None, True, False, 0, -1, 1, 0.5, -0.0, 1e-320, 1e308, 2**31, 2**63, -(2**63), 10**30, 10**400),
    *(float("nan"), float("inf"), "", " ", "x", "7", "\0", "\ud800", "²", "[/]", "{}", "%s", "a\nb", "x" * 5000),
    *([], [[]], [None], [1, 2], ["x"], [{}], {}, {"x": None}, {"": {"": []}}),
]
_WORDS = [
    *(json.dumps(value).encode() for value in _VALUES),
    *b"nan inf -inf .inf 1e999 0x10 010 1_0 ~ no &a *a << !!binary !!set !Tag ${ ${X} ~nobody".split(),
    *b"&#0; &x; <![CDATA[ <!-- \\ \\377\\377 \0 \xff \xef\xbb\xbf \xc2\xb2 \xd9\xa3 \xe2\x80\xa8".split(),
    *(bytes([sign]) for sign in b"{}[]<>()\"',:;#*?|-=\t\r\n "),
    b"9" * 5000,
    b"",
]


def _span(data, chance):
    start = chance.randint(0, len(data))
    return start, start + int(chance.expovariate(1 / 8))


def _bytes(data, chance):
    start, end = _span(data, chance)
    middle = chance.choice(
        [b"", chance.randbytes(end - start), b"\xff" * (end - start), data[slice(*_span(data, chance))]]
    )
    return data[:start] + middle + data[end:]


def _cut(data, chance):
    return data[: chance.choice([0, chance.randint(0, len(data))])]


def _repeat(data, chance):
    """Finds deep recursion, and time that grows faster than the input."""
    start, end = _span(data, chance)
    piece = chance.choice([data[start:end], chance.choice(_WORDS)]) or b" "
    return data[:start] + piece * (chance.choice([100, 30_000]) // len(piece)) + data[end:]


def _word(data, chance):
    if not (words := list(re.finditer(rb'"[^"\n]*"|[\w.+-]+', data))):
        return data
    values = [word for word in words if not re.match(rb"\s*[:{>]", data[word.end() : word.end() + 4])]
    word = chance.choice(values if values and chance.random() < 0.8 else words)
    new = chance.choice(words)[0] if chance.random() < 0.2 else chance.choice(_WORDS)
    return data[: word.start()] + new + data[word.end() :]


def _line(data, chance):
    lines = data.split(b"\n")
    line = lines[at := chance.randrange(len(lines))]
    lines[at : at + 1] = chance.choice([[], [line, line], [chance.choice(lines)], [b"  " + line], [line.strip()]])
    return b"\n".join(lines)


def _encoding(data, chance):
    return data.decode("latin-1").encode(chance.choice(["utf-16", "utf-16-be", "utf-32", "utf-8-sig"]))


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _json(data, chance):
    try:
        root = [json.loads(data)]
        holder, key = chance.choice(list(_places(root)))
    except (ValueError, RecursionError):
        return _word(data, chance)
    if holder is not root and chance.random() < 0.15:
        del holder[key]
    else:
        holder[key] = chance.choice(_VALUES)
    return json.dumps(root[0]).encode()


_WEIGHTS = {_bytes: 3, _cut: 1, _repeat: 1, _word: 4, _line: 2, _encoding: 0.3, _json: 12}


def mutated(data, chance):
    for change in chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=chance.choice([1, 1, 1, 2, 4])):
        data = change(data, chance)
    return data
