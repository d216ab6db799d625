"""Trace files as people save them, and the prompts that they stand for."""

import json

import pytest

from baton import ConfigError
from orchestrator.cli.bench.traces import read_trace
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape, count_reusable_tokens

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CSV = HEADER + "2024-03-01 23:59:59.5000000,1200,40\n2024-03-02 00:00:01.7500000,90,7\n"
CSV_SHAPES = [RequestShape(1200, 40, 0), RequestShape(90, 7, 2.25)]


def jsonl(*rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    return "".join(json.dumps(dict(zip(keys, row, strict=False))) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(content, timed=True, **options):
        path = tmp_path / "trace.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, timed=timed, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        "sep=;\n" + CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        "Requests, March\n\n" + CSV.replace(",", ", ") + ",,\n\n",
        CSV.replace("ContextTokens", "context_tokens").replace("1200", '"1200.0"'),
        "GeneratedTokens,id,ContextTokens,Timestamp\n"
        "7,b,90,2024-03-02T01:00:01.75+01:00\n"
        "40,a,1200,2024-03-01T23:59:59.5Z",
    ],
)
def test_a_csv_is_read_however_it_was_saved(read, content):
    assert read(content) == CSV_SHAPES


@pytest.mark.parametrize(
    "spelling",
    ["11/{}/2023 {}", "{}.11.2023 {}", "2023/11/{} {}", "{} Nov 2023 {}", "2023-11-{} {} UTC"],
)
def test_a_date_is_read_in_any_spelling_that_has_one_meaning(read, spelling):
    rows = [
        f"{spelling.format(*moment)},90,7\n" for moment in ((16, "11:59:59 PM"), (17, "00:00:01.5"))
    ]
    assert [shape.arrival_s for shape in read(HEADER + "".join(rows))] == [0, 2.5]


@pytest.mark.parametrize(
    "cell", ["15:46.7", "16/11/23 18:15", "Nov 16 18:15", "1700158546", "9" * 40]
)
def test_a_date_that_would_take_a_guess_is_refused(read, cell):
    with pytest.raises(
        ConfigError, match=r"line 2: TIMESTAMP .* no whole date, or could be several"
    ):
        read(f"{HEADER}{cell},90,7\n")


def test_times_are_needed_only_to_replay_them(read):
    spreadsheet = HEADER + "1/2/2024 23:59,1200,40\n1/2/2024 23:58,90,7\n"
    assert read(spreadsheet, timed=False) == [RequestShape(1200, 40), RequestShape(90, 7)]
    with pytest.raises(ConfigError, match=r"line 2: TIMESTAMP is '1/2/2024 23:59'.*--rate"):
        read(spreadsheet)


def test_a_row_of_totals_is_no_request_even_if_times_are_not_read(read):
    with pytest.raises(ConfigError, match="line 4 is no request"):
        read(CSV + "Total,1290,47\n", timed=False)


def test_rows_beyond_the_limit_are_not_read(read):
    assert read(CSV + "Total,1290,47\n", limit=2) == CSV_SHAPES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no requests"),
        (HEADER, "holds no requests"),
        (CSV.encode("utf-16"), "not UTF-8"),
        ("a,b,c\n1,2,3\n", "neither an Azure CSV"),
        ("TIMESTAMP,ContextTokens\n", "one GeneratedTokens column, not 0"),
        (CSV.replace("1200", "1.200"), r"line 2: ContextTokens is '1\.200'"),
        (CSV.replace("1200", "1,200"), "line 2 has 4 values"),
        (CSV.replace(",7", ",-7"), "line 3: GeneratedTokens is '-7'"),
        (CSV.replace(",7", ""), "line 3: GeneratedTokens is ''"),
        (jsonl((0, 600, 5, [1, 2])) + "\n" + jsonl((0, 600)), "line 3: .*output_length"),
        (jsonl((0, 600, 5, [1, 2]))[:-9], "line 1: .*truncated"),
        (jsonl((None, 600, 5, [1, 2])), "line 1 has no timestamp"),
        (jsonl((0, 64, 5, [1, 2, 3, 4])), "4 hash_ids for 64 tokens"),
        ("# March\n" + jsonl((0, 600, 5, [1, 2])), "begins on line 2"),
        ("[" + jsonl((0, 600, 5, [1, 2])) + "]", "each line must be one JSON object"),
    ],
)
def test_a_wrong_trace_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(ConfigError, match=f"trace.txt.*{cause}"):
        read(content)


@pytest.mark.parametrize(("divisor", "shared"), [(1, 1024), (32, 32), (10, 102)])
def test_prompts_share_exactly_the_prefixes_that_their_hash_ids_say(read, divisor, shared):
    rows = [
        (1000, 1600, 320, [7, 8, 9, 10]),
        (3500, 1280, 0, [7, 8, 11]),
        (3500, 640, 64, [12, 13]),
    ]
    trace = read(jsonl(*rows))
    shapes = [shape.shrink(divisor) for shape in trace]
    prompts = RandomPrompts(seed=1)
    first, second, third = map(prompts.generate, shapes)

    assert [shape.arrival_s for shape in shapes] == [0, 2.5, 2.5]
    assert [shape.output_tokens for shape in shapes[:2]] == [320 // divisor, 1]
    lengths = [len(first), len(second), len(third)]
    assert lengths == [1600 // divisor, 1280 // divisor, 640 // divisor]
    assert first[:shared] == second[:shared]
    assert first[shared] != second[shared]
    assert count_reusable_tokens(shapes) == shared
    assert first[0] != third[0]


def test_other_prompts_are_all_different_and_depend_only_on_the_seed():
    def generate(seed):
        prompts = RandomPrompts(seed)
        return [tuple(prompts.generate(RequestShape(4, 1))) for _ in range(50)]

    assert generate(1) == generate(1)
    assert len({*generate(1), *generate(2)}) == 100
