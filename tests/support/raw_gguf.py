"""GGUF bytes spelt out with `struct`, for the odd and damaged files that no library will write."""

import struct

import gguf

UINT8, UINT16, UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY, UINT64 = 0, 2, 4, 5, 6, 7, 8, 9, 10


def string(raw):
    raw = raw.encode() if isinstance(raw, str) else raw
    return struct.pack("<Q", len(raw)) + raw


def key(name, kind, raw):
    return string(name) + struct.pack("<I", kind) + raw


def array(kind, count, raw=b""):
    return struct.pack("<IQ", kind, count) + raw


def entry(name, dims, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


def header(keys=(), entries=(), version=3, alignment=32):
    head = struct.pack("<4sIQQ", b"GGUF", version, len(entries), len(keys)) + b"".join([*keys, *entries])
    return head + bytes(-len(head) % alignment)


def typed_gguf(kind):
    """A GGUF that says only its `general.type`."""
    return header([key(b"general.type", 8, string(kind.encode()))])


def repack(source, target, *, version=3, alignment=None, extra_keys=(), data_order=None, gap=0, tail=b""):
    """The same model laid out another way. `data_order` rearranges the tensors' bytes, but not their entries."""
    reader = gguf.GGUFReader(source)
    fields = [field for name, field in reader.fields.items() if not name.startswith("GGUF.")]
    keys = [b"".join(part.tobytes() for part in field.parts) for field in fields] + list(extra_keys)
    if alignment:
        keys.append(key("general.alignment", UINT32, struct.pack("<I", alignment)))
    alignment = alignment or 32
    data, offsets = bytearray(), {}
    for tensor in (data_order or list)(reader.tensors):
        data += bytes(-len(data) % alignment + gap * alignment)
        offsets[tensor.name] = len(data)
        data += tensor.data.tobytes()
    entries = [entry(t.name, t.shape.tolist(), t.tensor_type, offsets[t.name]) for t in reader.tensors]
    target.write_bytes(header(keys, entries, version, alignment) + data + tail)
    return target


def read(path):
    """A file as `gguf` reads it: ({key: its bytes}, {tensor: (type, shape, bytes)})."""
    reader = gguf.GGUFReader(path)
    keys = {
        name: b"".join(part.tobytes() for part in field.parts[2:])
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.")
    }
    return keys, {t.name: (t.tensor_type, tuple(t.shape.tolist()[::-1]), t.data.tobytes()) for t in reader.tensors}


def values(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items() if "tokenizer" not in name}
