"""Damage to protobuf messages that leaves them well formed, and so gets past the parser."""

from contextlib import suppress

from google.protobuf.descriptor import FieldDescriptor

from demitasse.caffe2.runtime.schema import schemas
from stress.spoiling import WILD_FLOATS, WILD_INTEGERS, wild_like
from tests.ops.records import pick

#: Damage to these is refused at once, so they get less of it.
_CODES = ("ir_version", "elem_type", "data_type", "type")


def _places(message):
    """Each field that is set, however deep, with the message that has it."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for each in value if _is_list(value) else [value]:
                yield from _places(each)


def _is_list(value):
    return hasattr(value, "extend")


def _other(rng, field, value, words):
    if field.type == FieldDescriptor.TYPE_STRING:
        return pick(rng, ["", "\0", *[pick(rng, words)] * 8])
    if field.type == FieldDescriptor.TYPE_BYTES:
        word = pick(rng, words).encode()
        return pick(rng, [b"", b"\xff", word, value[:-1], value * 2, rng.bytes(len(value))])
    is_code = field.enum_type or field.name.endswith("_type")
    return int(rng.integers(24)) if is_code else wild_like(rng, value)


def _add(rng, message, words):
    """Set any of its fields, and give that. A new message may lack what it requires."""
    field = pick(rng, message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if field.message_type:
        (inner := value.add() if _is_list(value) else value).SetInParent()
        if rng.random() < 0.6:
            _add(rng, inner, words)
    elif _is_list(value):
        value.append(_other(rng, field, b"" if field.type == field.TYPE_BYTES else 0, words))
    else:
        setattr(message, field.name, _other(rng, field, value, words))
    return field


def spoil(rng, message):
    """Change, add, drop or repeat a value, and say which. Names are from within the message."""
    if not (places := list(_places(message))):
        return "nothing is changed"
    words = ["x"]
    for owner, field in places:
        if field.type == FieldDescriptor.TYPE_STRING:
            words += value if _is_list(value := getattr(owner, field.name)) else [value]
    numbers = [x for x in places if not x[1].message_type and x[1].type != x[1].TYPE_STRING]
    numbers = [x for x in numbers if x[1].name not in _CODES] or places
    owner, field = pick(rng, pick(rng, [places, numbers, numbers]))
    value, how = getattr(owner, field.name), rng.random()
    with suppress(ValueError, TypeError):  # The field cannot hold it.
        if rng.random() < 0.1:
            field = _add(rng, owner, words)
        elif not _is_list(value):
            if field.message_type or how < 0.15:
                owner.ClearField(field.name)
            else:
                setattr(owner, field.name, _other(rng, field, value, words))
        elif how < (0.5 if field.message_type else 0.15):
            del value[rng.integers(len(value))]
        elif field.message_type or how < 0.3:
            value.append(value[rng.integers(len(value))])
        else:
            place = rng.integers(len(value))
            value[place] = _other(rng, field, value[place], words)
    now = " ".join(str(getattr(owner, field.name)).split())[:200]
    return f"{field.full_name} of {getattr(owner, 'name', '')!r} is {now}"


def spoil_operator(rng, op):
    """As `spoil`, or give a Caffe2 operator an argument that it takes, or work in place."""
    how = rng.random()
    if how < 0.15 and op.input and op.output:
        op.output[rng.integers(len(op.output))] = pick(rng, op.input)
    elif how < 0.6 and op.type in schemas() and (taken := schemas()[op.type].args):
        argument = op.arg.add(name=pick(rng, taken).name)
        for place in reversed(range(len(op.arg) - 1)):
            if op.arg[place].name == argument.name:
                del op.arg[place]
        if (kind := rng.random()) < 0.55:
            argument.i = pick(rng, WILD_INTEGERS)
        elif kind < 0.75:
            argument.f = pick(rng, WILD_FLOATS)
        else:
            argument.ints.extend(pick(rng, WILD_INTEGERS) for _ in range(rng.integers(5)))
    else:
        spoil(rng, op)
