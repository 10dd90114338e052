"""Texts, on a tiny random model and on sentence models from the Hub."""

import copy
import csv
import dataclasses
import io
import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import need_onnx_export, tiny_text_model
from PIL import Image
from tokenizers import Tokenizer
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fewshot
from fewshot import EpisodicSampler, PrototypicalClassifier, embed, prototypical_loss, runtime
from fewshot._media import look_foreign
from fewshot.cli import main
from fewshot.encoders import TextEncoder, load_encoder
from fewshot.fitting import remove

pytestmark = [
    pytest.mark.slow,  # Every test here loads a model with transformers.
    pytest.mark.filterwarnings("ignore:.*can only place a threshold"),
]
ODD = [
    'a "card", lost;\nreally',
    "NA",
    "null",
    "猫がいる 😀",
    "=1+1",
    "  Mixed CASE ",
    "word " * 700,
]
ROWS = [(f"{word} {word} {end}", word) for word in ("card", "loan") for end in "abcd"]
TEXTS = [text for text, _ in ROWS]
LABELS = [label for _, label in ROWS]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_text_model(tmp_path_factory.mktemp("tiny"))


def write_csv(path, rows, header=("text", "label"), **options):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows([header, *rows])
    return path


def check_against_sentence_transformers(source):
    from sentence_transformers import SentenceTransformer  # It is slow to import.

    prompt = "query: " if source == "intfloat/e5-small-v2" else None
    reference = SentenceTransformer(str(source), device="cpu")
    expected = reference.encode(ODD, prompt=prompt, convert_to_tensor=True)
    encoder = load_encoder(source)
    assert_close(embed(encoder, ODD, batch_size=2)[:-1], expected[:-1], atol=2e-5, rtol=1e-4)

    cutting = copy.copy(encoder)  # An encoder from an earlier release cuts long texts.
    cutting.preprocess = replace(encoder.preprocess, whole=False)
    with pytest.warns(UserWarning, match="1 of 1 texts were cut"):
        assert_close(embed(cutting, ODD[-1:]), expected[-1:], atol=2e-5, rtol=1e-4)
    return encoder


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_hub_models_embed_as_in_sentence_transformers(name, hub):
    check_against_sentence_transformers(name)


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "cls", "dense": True},
        {"pooling": "max", "prompt": "a b: "},
        {"pooling": "mean_sqrt_len_tokens", "prompt": "a b: ", "include_prompt": False},
        {"pooling": "weightedmean"},
        {"pooling": "lasttoken", "dense": True},
    ],
)
def test_a_models_own_steps_are_followed_and_stored(options, tmp_path):
    encoder = check_against_sentence_transformers(tiny_text_model(tmp_path, **options))
    fewshot.fit(TEXTS, LABELS, encoder=encoder).save(tmp_path / "m.pt")
    for restored in (
        PrototypicalClassifier.load(tmp_path / "m.pt").encoder,
        pickle.loads(pickle.dumps(encoder)),
    ):
        assert_close(restored(ODD[:4]), encoder(ODD[:4]))


def test_a_long_text_is_the_mean_of_its_pieces_up_to_the_limit(tiny):
    encoder = load_encoder(tiny)  # Each piece has room for 38 words.
    pieces = ["card " * 38, "a b " * 19, "loan " * 38]
    together = encoder(["a", "".join(pieces), "b"])
    assert_close(together[1], encoder(pieces).mean(0))
    assert_close(together[::2], encoder(["a", "b"]))
    with pytest.raises(ValueError, match="100,000 characters"):
        encoder(["a" * 100_001])


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_model_and_its_export_read_the_end_of_a_text(tiny, multi_label, cli):
    need_onnx_export()
    start = "a b c d " * 20
    labels = [[label] for label in LABELS] if multi_label else LABELS
    texts = [start + f"{text} " * 9 for text in TEXTS]
    model = fewshot.fit(texts, labels, encoder=tiny, multi_label=multi_label)
    model.save("m.pt")
    cli("export", "m.pt", "m.onnx")
    exported = fewshot.load("m.onnx")
    Path("notes.txt").write_text("card\n\nloan")
    new = [start + "loan loan e " * 9, "a", start + "card card e " * 9]
    assert_close(
        torch.tensor(exported.predict_proba(new)), model.predict_proba(new), atol=1e-3, rtol=0
    )
    for each in (model, exported):
        assert each.predict(new)[::2] == [labels[-1], labels[0]]
    lines = cli("predict", "m.onnx", "notes.txt").splitlines()
    assert [line.partition("\t")[0] for line in lines] == ["card", "", "loan"]


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_model_file_holds_no_text_and_no_token_ids(tiny, multi_label, tmp_path):
    texts = [f"z y x w v u {text}" for text in TEXTS]
    labels = [[label] for label in LABELS] if multi_label else LABELS
    model = fewshot.fit(texts, labels, encoder=tiny, multi_label=multi_label)
    model.save(tmp_path / "m.pt")
    stored = (tmp_path / "m.pt").read_bytes()
    assert b"z y x w v u" not in stored
    token_ids = Tokenizer.from_str(model.encoder.preprocess.tokenizer).encode(texts[0]).ids[1:7]
    for dtype in (np.uint8, np.int16, np.int32, np.int64):
        assert np.array(token_ids, dtype).tobytes() not in stored


def test_a_suggested_sheet_teaches_the_model_the_pools_columns(tiny, cli):
    rows = [(label, text[-1]) for text, label in ROWS]
    write_csv("pool.csv", rows, header=("subject", "body"))
    flags = ["--text-column", "subject", "--text-column", "body", "--encoder", tiny]
    sheet = pd.read_csv(io.StringIO(cli("suggest", "pool.csv", "-n", 6, *flags)))
    sheet.assign(label=sheet["subject"]).to_csv("sheet.csv", index=False)
    cli("fit", "sheet.csv", "--encoder", tiny, "--out", "m.pt")
    records = json.loads(cli("predict", "m.pt", "pool.csv", "--json"))
    assert [record["text"] for record in records] == [" ".join(row) for row in rows]
    assert list(fewshot.fit("sheet.csv", encoder=tiny).text_columns) == ["subject", "body"]


def test_the_remembered_columns_are_joined_in_a_data_frame_too(tiny, tmp_path):
    rows = [(label, text[-1], label) for text, label in ROWS]
    path = write_csv(tmp_path / "a.csv", rows, header=("subject", "body", "label"))
    model = fewshot.fit(fewshot.read_table(path, text_column=["subject", "body"]), encoder=tiny)
    frame = pd.read_csv(path)
    for table in (frame, frame.to_dict("records")):
        assert_close(model.distances(table), model.distances(path))
    more = pd.DataFrame({"subject": [None], "body": ["z"], "label": ["card"]})
    assert model.add(more).examples.names[-1] == "z"


def test_it_learns_in_a_users_own_loop(tiny):
    encoder = TextEncoder(tiny)
    pairs = [(text, i % 2) for i, text in enumerate(TEXTS)]
    optimizer = torch.optim.Adam(encoder.parameters(), 0.01)
    losses = []
    sampler = EpisodicSampler([label for _, label in pairs], 2, 2, 2, n_episodes=40, seed=0)
    for texts, targets in DataLoader(pairs, batch_sampler=sampler):
        losses.append(prototypical_loss(encoder(texts), targets, 2, scale=5).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert sum(losses[-5:]) < 0.3 * sum(losses[:5])


def test_every_container_and_copy_of_a_table_gives_one_model(tiny, tmp_path):
    import datasets  # It is slow to import.

    rows = [*ROWS, *((text.strip(), "odd") for text in ODD[:-1]), ("x" * 90_000, "odd")]
    texts = [text for text, _ in rows]
    labels = [label for _, label in rows]
    records = [{"id": 7, "Sentence": text, "label": label, "by": "a"} for text, label in rows]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    labels_first = [(label, text) for text, label in rows]
    flipped = write_csv(tmp_path / "b.csv", labels_first, ["Intent", "MESSAGE"], delimiter=";")
    flipped.write_bytes("\ufeffFrom support;\r\n;\r\n".encode() + flipped.read_bytes())
    expected = fewshot.fit(texts, labels, encoder=tiny)
    assert expected.counts.tolist() == [4, 4, 7]
    for examples in (
        write_csv(tmp_path / "a.csv", rows),
        write_csv(tmp_path / "a.tsv", rows, delimiter="\t", quoting=csv.QUOTE_ALL),
        flipped,
        tmp_path / "a.jsonl",
        rows,
        [list(row) for row in rows],
        records,
        pd.DataFrame(records),
        datasets.Dataset.from_list(records),
    ):
        model = fewshot.fit(examples, encoder=tiny)
        assert_close(model.distances(texts), expected.distances(pd.Series(texts)))
        assert next(model.answers(["NA"])).nearest_example == "NA"


def test_a_gap_is_named_with_its_line(cli, tiny):
    import datasets  # It is slow to import.

    table = write_csv("a.csv", [*ROWS, ("", "card")])
    assert "line 10 has no text" in cli("fit", table, "--out", "m.pt", fails=True)
    with pytest.warns(UserWarning, match="line 10 has no label"):
        model = fewshot.fit(write_csv("b.csv", [*ROWS, ("hi", " ")]), encoder=tiny)
    assert model.counts.sum() == len(ROWS)
    with pytest.raises(ValueError, match="text 8 is empty"):
        fewshot.fit([*TEXTS, " "], [*LABELS, "card"], encoder=tiny)
    with pytest.raises(ValueError, match="item 8 is missing"):
        fewshot.fit(pd.Series([*TEXTS, None]), [*LABELS, "card"], encoder=tiny)
    with pytest.raises(ValueError, match="text 8 has no label"):
        fewshot.fit(
            datasets.Dataset.from_dict({"a": [*TEXTS, "x"]})["a"], [*LABELS, ""], encoder=tiny
        )


def test_case_and_spacing_make_no_new_example(tiny):
    variants = [text.upper().replace(" ", "  ") for text in TEXTS]
    with pytest.warns(UserWarning, match="count only once; there are 8"):
        model = fewshot.fit(TEXTS + variants, LABELS * 2, encoder=tiny)
    assert model.counts.tolist() == [4, 4]


def test_a_folder_has_one_text_per_file(cli, tiny):
    for number, (text, label) in enumerate(ROWS):
        Path("texts", label).mkdir(parents=True, exist_ok=True)
        Path("texts", label, f"{number}.txt").write_text(text.replace(" ", "\n"))
    cli("fit", "texts", "--encoder", tiny, "--out", "m.pt")
    assert "7.txt" in cli("predict", "m.pt", "texts", "--csv").splitlines()[-1]
    cli("fit", "texts/card/0.txt", "--remove", "--out", "m.pt")
    assert PrototypicalClassifier.load("m.pt").counts.tolist() == [3, 4]


def test_a_model_without_its_pooling_file_is_refused(tmp_path):
    source = tiny_text_model(tmp_path, pooling="cls")
    next(Path(source).glob("*Pooling/config.json")).unlink()
    with pytest.raises(OSError, match=r"lacks .*config\.json"):
        TextEncoder(source)


def test_a_text_under_two_labels_is_named_with_both_lines(tiny, tmp_path):
    path = write_csv(tmp_path / "a.csv", [*ROWS, (TEXTS[1], "loan")])
    with pytest.warns(UserWarning, match=r"line 3 \('card'\) is .*line 10 \('loan'\)"):
        assert fewshot.fit(path, encoder=tiny).counts.tolist() == [3, 4]


def test_the_working_loop_on_the_command_line(cli, tiny, monkeypatch):
    write_csv("a.csv", [*ROWS, ("loan loan e", "card")])
    out = cli("fit", "a.csv", "--encoder", tiny, "--out", "m.pt")
    assert "loan loan e" in out.partition("Check these")[2]
    cli("fit", write_csv("b.csv", [("loan loan e", "loan")]), "--add", "--relabel", "--out", "m.pt")
    assert PrototypicalClassifier.load("m.pt").counts.tolist() == [4, 5]

    Path("new.txt").write_text("card card f\n\nloan loan f\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("new.txt").read_bytes())))
    for source in ("new.txt", "-"):
        answers = json.loads(cli("predict", "m.pt", source, "--json"))
        assert [(answer["text"], answer["label"]) for answer in answers] == [
            ("card card f", "card"),
            ("", None),
            ("loan loan f", "loan"),
        ]

    header = ["id", "text", "label", "note"]
    write_csv("new.csv", [(-7, "=card,\ncard", "?", "@a;=b"), (8, "loan loan g", "", "")], header)
    Path("answers.csv").write_text(cli("predict", "m.pt", "new.csv", "--csv"))
    table = pd.read_csv("answers.csv", keep_default_na=False)
    assert table[["text", "label", "id", "given_label", "note"]].values.tolist() == [
        ["'=card,\ncard", "card", -7, "?", "'@a;'=b"],
        ["loan loan g", "loan", 8, "", ""],
    ]
    cli("fit", "answers.csv", "--add", "--out", "m.pt")
    model = PrototypicalClassifier.load("m.pt")
    assert remove(model, ["=card,\ncard"]).counts.tolist() == [4, 6]
    write_csv("test.csv", [("card z", "loan")])
    report = json.loads(cli("evaluate", "m.pt", "--data", "test.csv", "--json"))
    assert (report["accuracy"], report["mistakes"][0]["text"]) == (0, "card z")


def test_an_empty_text_costs_no_other_answer(cli, tiny, capsys):
    fewshot.fit(TEXTS, LABELS, encoder=tiny).save("m.pt")
    write_csv("new.csv", [("", 1), ("card", 2)], ["text", "id"])
    assert main(["predict", "m.pt", "new.csv"]) == 1
    out, err = capsys.readouterr()
    assert out.startswith("\ncard\tcard") and "line 2 lacks a text" in err


def test_the_wrong_kind_of_input_gets_one_line(cli, tiny, run, photos):
    folder = photos("photos", {"a": (0, 0, 0), "b": (200, 0, 0)})
    Path("new.txt").write_text("hello")
    Path("paths.csv").write_text("path,label\nphotos/a/0.png,a")
    cli("fit", folder, "--encoder", run, "--out", "photos.pt")
    cli("fit", write_csv("texts.csv", ROWS), "--encoder", tiny, "--out", "texts.pt")
    for source in ("texts.csv", "new.txt", "-", "my card"):
        assert "reads images" in cli("predict", "photos.pt", source, fails=True)
    for source in (folder, folder / "a/0.png", "paths.csv"):
        error = cli("predict", "texts.pt", source, fails=True)
        assert "image" in error and "texts" in error
    assert "reads images" in cli("fit", "texts.csv", "--add", "--out", "photos.pt", fails=True)
    assert "holds images" in cli("fit", folder, "--add", "--out", "texts.pt", fails=True)
    for image in (folder / "a/0.png", Image.new("L", (4, 4))):
        with pytest.raises(TypeError, match="reads texts"):
            PrototypicalClassifier.load("texts.pt").predict([image])
    with pytest.raises(FileNotFoundError, match="not texts"):
        PrototypicalClassifier.load("photos.pt").predict(["my card never came"])


def test_a_labels_words_are_one_more_example_but_count_in_no_figure(tiny):
    encoder = TextEncoder(tiny)
    ours = fewshot.fit(TEXTS, LABELS, encoder=encoder, head="prototypes", keep=0.5)

    def embed(texts):
        return torch.nn.functional.normalize(fewshot.embed(encoder, texts))

    names = embed(["card", "loan"])
    centred_names = names - names.mean(0) + embed(TEXTS).mean(0)
    by_hand = PrototypicalClassifier()
    by_hand.fit(torch.cat([embed(TEXTS), centred_names]), [*LABELS, "card", "loan"])
    assert_close(ours.distances(ODD[:4]), by_hand.distances(embed(ODD[:4])))
    assert ours.counts.tolist() == [4, 4]
    stretched = by_hand.distances(embed(TEXTS)).amin(1) * 6 / 4  # each left out of a mean of five
    assert ours.calibration.threshold == pytest.approx(np.median(stretched), rel=1e-3)
    one_each = fewshot.fit(TEXTS[::4], LABELS[::4], encoder=encoder)
    assert (one_each.calibration, set(one_each.leave_one_out().values())) == (None, {None})


@pytest.mark.parametrize("names", [(0, 1), ("A1", "B2"), ("class_1", "class_2"), ("loan", "card")])
def test_codes_and_misleading_labels_are_not_used_as_examples(names, tiny):
    labels = [names[i // 4] for i in range(8)]
    plain = PrototypicalClassifier(TextEncoder(tiny), normalize=True, head="kernel_ridge")
    ours = fewshot.fit(TEXTS, labels, encoder=tiny)
    assert_close(ours.distances(ODD[:4]), plain.fit(TEXTS, labels).distances(ODD[:4]))


@pytest.mark.filterwarnings("ignore:.*texts were cut")
def test_onnx_holds_the_tokenizer(cli, tiny):
    need_onnx_export()
    model = fewshot.fit(TEXTS, LABELS, encoder=tiny, keep=0.5)
    model.save("m.pt")
    cli("export", "m.pt", "m.onnx")
    served = runtime.load("m.onnx")
    texts = [*ODD, "card card", ""]
    np.testing.assert_allclose(served.predict_proba(texts), model.predict_proba(texts), atol=1e-3)
    assert served.predict(texts, reject=True) == model.predict(texts, reject=True)
    with pytest.raises(TypeError, match="pass its column"):
        served.predict(pd.DataFrame({"text": TEXTS}))
    write_csv("new.csv", ROWS)
    assert cli("predict", "m.onnx", "new.csv") == cli("predict", "m.pt", "new.csv")


def test_a_client_can_use_the_stored_tokenizer_as_it_is(tiny, tmp_path):
    import onnx

    need_onnx_export()
    encoder = TextEncoder(tiny)
    tokenizer = Tokenizer.from_str(encoder.preprocess.tokenizer)
    tokenizer.enable_padding(length=8)
    tokenizer.enable_truncation(8)
    encoder.preprocess = dataclasses.replace(encoder.preprocess, tokenizer=tokenizer.to_str())
    fewshot.export.to_onnx(fewshot.fit(TEXTS, LABELS, encoder=encoder), tmp_path / "m.onnx")
    stored = onnx.load(tmp_path / "m.onnx")
    metadata = {each.key: json.loads(each.value) for each in stored.metadata_props}
    as_stored = Tokenizer.from_str(metadata["preprocess"]["tokenizer"])
    assert [len(as_stored.encode("card " * n).ids) for n in (1, 20)] == [3, 22]
    assert [each.version for each in stored.opset_import if each.domain == ""] == [20]


@pytest.mark.slow
def test_single_letters_of_another_script_are_not_english_words(hub):
    english = TextEncoder("sentence-transformers/all-MiniLM-L6-v2").preprocess
    assert look_foreign(["मेरा कार्ड खो गया है", "मुझे लोन चाहिए", "खाता कैसे खोलें"], english)
    assert not look_foreign(["my card is lost", "a loan for a café", "open an account"], english)


def test_banking77_from_five_examples(real_data, hub):
    folder = real_data / "intents/banking77"
    if not folder.is_dir():
        pytest.skip("FEWSHOT_DATA holds no intents/")
    assert fewshot.fit(folder / "train_5.csv").score(folder / "test.csv", batch_size=512) >= 0.82
