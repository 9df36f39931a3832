"""Fails if a change to proto/lossd/v1 would break a client that was built before it.

proto/baseline.txt has a line for each thing that such a client relies on. Every line must still
hold; new ones are welcome. `--update` makes today's contract the baseline.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorSet

HEADER = "# What clients rely on. Written by `make baseline`."


def of_field(scope: str, message: Any, field: Any) -> str:
    label = Field.Label.Name(field.label).removeprefix("LABEL_").lower()
    kind = field.type_name.lstrip(".") or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
    words = [f"field {scope}.{field.name} = {field.number}: {label} {kind}"]
    if field.HasField("default_value"):
        words.append(f"default {field.default_value}")
    if field.HasField("oneof_index"):
        words.append(f"oneof {message.oneof_decl[field.oneof_index].name}")
    if field.json_name != field.name:
        words.append(f"JSON {field.json_name}")
    return ", ".join(words)


def of_types(scope: str, messages: Iterable[Any], enums: Iterable[Any]) -> Iterator[str]:
    for enum in enums:
        # The first value is the default of every field that names none.
        yield f"enum {scope}.{enum.name}: first {enum.value[0].name}"
        yield from (f"value {scope}.{enum.name}.{each.name} = {each.number}" for each in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        # In the message's own line, so that a new required field changes a line too.
        required = [field.name for field in message.field if field.label == Field.LABEL_REQUIRED]
        yield f"message {name}" + "".join(f", requires {each}" for each in required)
        yield from (of_field(name, message, field) for field in message.field)
        yield from of_types(name, message.nested_type, message.enum_type)


def promises(folder: Path) -> Iterator[str]:
    sources = sorted(str(path.relative_to(folder)) for path in folder.glob("lossd/v1/*.proto"))
    with tempfile.NamedTemporaryFile() as out:
        subprocess.run(["protoc", "-I.", "-o", out.name, *sources], cwd=folder, check=True)
        files = FileDescriptorSet.FromString(Path(out.name).read_bytes()).file
    for file in files:
        yield f"file {file.name}: {file.syntax or 'proto2'}"
        yield from of_types(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for rpc in service.method:
                takes = "stream " * rpc.client_streaming + rpc.input_type.lstrip(".")
                gives = "stream " * rpc.server_streaming + rpc.output_type.lstrip(".")
                yield f"rpc {file.package}.{service.name}.{rpc.name}({takes}) returns ({gives})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "proto")
    flags = parser.parse_args()
    baseline, now = flags.folder / "baseline.txt", [HEADER, *promises(flags.folder)]
    if flags.update:
        baseline.write_text("\n".join(now) + "\n")
    before = baseline.read_text().splitlines()
    broken = [line for line in before if line not in now]
    for line in broken:
        print(f"contract: no longer holds: {line}")
    if not broken:
        print(f"contract: compatible, with {len(set(now) - set(before))} additions to the baseline")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
