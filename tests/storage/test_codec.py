"""The codec reproduces the records that earlier releases wrote."""

import json
from pathlib import Path

import pytest

from sweeps.storage.codec import decode_event, decode_space, encode_event, encode_space

JOURNALS = sorted(Path(__file__).parent.rglob("journal.jsonl"))


@pytest.mark.parametrize("path", JOURNALS, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_stored_records_round_trip(path):
    created, *records = map(json.loads, path.read_bytes().splitlines())
    encoded = encode_event(decode_event(created))
    for key in ("plan", "terms"):
        assert {name: encoded[key][name] for name in created[key]} == created[key]
    assert json.loads(json.dumps(encode_space(decode_space(created["plan"]["space"])))) == created["plan"]["space"]
    for record in records:
        encoded = encode_event(decode_event(record)) | {"t": record["t"]}
        assert {key: value for key, value in encoded.items() if value} == {
            key: value for key, value in record.items() if value
        }


@pytest.mark.parametrize(
    "record",
    [
        {"event": "queued", "id": "a", "params": {"x": 1}, "seed": 0, "repeats": 0},
        {"event": "leg", "trial": 0, "start": 0, "stop": 1, "worker": "", "baseline": False, "queued": "a"},
        {"event": "progress", "trial": 0, "epochs": [], "resumable": False, "outcome": None, "doubt": "a"},
        {"event": "progress", "trial": 0, "epochs": [], "resumable": False, "outcome": None, "unsaved": "a"},
        {"event": "confirming", "trials": [1], "seeds": 3},
        {"event": "confirmed", "results": []},
        {"event": "stopped", "state": "failed"},
    ],
    ids=lambda record: record["event"],
)  # fmt: skip
def test_format_2_records_that_no_fixture_has_round_trip(record):
    assert encode_event(decode_event(record)) == record
