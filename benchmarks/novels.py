"""Makes the novels of docs/results.md from a clone of https://github.com/COST-ELTeC/ELTeC-eng."""

import argparse
import csv
import gzip
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

_TEI = "{http://www.tei-c.org/ns/1.0}"
_BLOCKS = {f"{_TEI}{name}" for name in ("head", "p", "l")}
_SHORTEST_CHAPTER = 1000


def blocks(element: ElementTree.Element) -> Iterator[str]:
    """Its headings, paragraphs and lines of verse, each on one line."""
    if element.tag not in _BLOCKS:
        for child in element:
            yield from blocks(child)
    elif text := " ".join("".join(element.itertext()).split()):
        yield text


def chapters(file: Path, count: int) -> list[str]:
    try:
        divisions = ElementTree.parse(file).iterfind(f".//{_TEI}body//{_TEI}div")
    except (OSError, ElementTree.ParseError) as error:
        sys.exit(f"Cannot read {file}: {error}")
    texts = (
        "\n\n".join(blocks(each)) + "\n" for each in divisions if each.get("type") in ("chapter", "letter")
    )
    found = [text for text in texts if len(text) >= _SHORTEST_CHAPTER]
    if len(found) < count:
        sys.exit(f"{file} has {len(found)} chapters, and {count} are wanted.")
    return found[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    parser.add_argument("output", type=Path, help="a folder")
    parser.add_argument("--list", type=Path, default=Path(__file__).with_name("novels.csv"))
    parser.add_argument("--no-spaces", action="store_true", help="leave out every space")
    arguments, splits = parser.parse_args(), dict[str, list[dict[str, str]]]()
    for row in csv.DictReader(arguments.list.read_text("utf-8").splitlines()):
        found = chapters(arguments.clone / "level1" / f"{row['novel']}.xml", int(row["chapters"]))
        splits.setdefault(row["split"], []).extend(
            {"id": f"{row['novel']}/{number}", "text": text.replace(" ", "") if arguments.no_spaces else text}
            for number, text in enumerate(found, 1)
        )
    arguments.output.mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (arguments.output / f"{split}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
        print(f"{split}: {len(rows):,} chapters, {sum(len(row['text'].encode()) for row in rows):,} bytes")


if __name__ == "__main__":
    main()
