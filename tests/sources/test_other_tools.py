"""Files as people and labelling tools write them, checked by what a model learns from them."""

import json
import tracemalloc

import pytest
from helpers import tiny_text_model
from PIL import Image

import fewshot
from fewshot.encoders import load_encoder

pytestmark = [
    pytest.mark.slow,  # The tiny text model is built with transformers.
    pytest.mark.filterwarnings("ignore:.*can only place a threshold"),
]
COLORS = {"cat": (200, 0, 0), "dog": (0, 0, 200)}


@pytest.fixture(scope="module")
def text_encoder(tmp_path_factory):
    return load_encoder(tiny_text_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write_file


@pytest.fixture
def learn(text_encoder):
    """Fit a model on a table, and return the label or the labels of each text that it holds."""

    def fit_and_list(table, **options):
        examples = fewshot.fit(table, encoder=text_encoder, **options).examples
        return dict(zip(examples.names, examples.labels, strict=True))

    return fit_and_list


@pytest.fixture
def text_model(text_encoder):
    return fewshot.fit(["card a", "loan b"], ["card", "loan"], encoder=text_encoder)


# The inputs of a prediction


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("new.txt", "a\n\nb\n\n", ["a", "", "b"]),
        ("new.txt", " \r\na\r\nb", ["", "a", "b"]),
        ("new.csv", "text\na\n\nb", ["a", "", "b"]),
        ("new.csv", "text\na\nquestion;category\nb;c", ["a", "question;category", "b;c"]),
        ("new.csv", "text\na\nquestion;category\nb", ["a", "question;category", "b"]),
    ],
)
def test_each_line_of_the_inputs_keeps_its_place(name, text, expected, text_model, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert [answer.text for answer in text_model.answers(tmp_path / name)] == expected


def test_a_text_in_a_table_may_be_the_name_of_a_picture(text_model, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("L", (4, 4)).save("photo.png")
    table = write("new.csv", "text\ncard a\nphoto.png\nloan b")
    assert [answer.text for answer in text_model.answers(table)] == [
        "card a",
        "photo.png",
        "loan b",
    ]


# Tables


def test_rows_that_a_quote_may_have_swallowed_are_refused(learn, write):
    with pytest.raises(ValueError, match="look like rows"):
        learn(write("a.csv", 'text,label\n"a,x\nb,y\nc",z\nd,z'))


def test_a_header_below_too_many_rows_is_refused_with_the_limit(learn, write):
    with pytest.raises(ValueError, match="first 1,000 rows"):
        learn(write("a.csv", "a title\n" * 1000 + "text,label\na,x"))


@pytest.mark.parametrize(
    "labels", [("Lost", "lost"), ("cat", "cat."), ("cat", "ｃａｔ"), ("1", "1.0")]
)
def test_two_spellings_of_a_label_are_refused(labels, learn, write):
    with pytest.raises(ValueError, match=f"{labels[0]!r} and {labels[1]!r}"):
        learn(write("a.csv", f"text,label\na,{labels[0]}\nb,{labels[1]}"))


@pytest.mark.parametrize("missing", ["N/A", "nan", "#DIV/0!", "?", "Unlabeled"])
def test_a_placeholder_is_no_class(missing, learn, write, recwarn):
    table = write("a.csv", f"text,label\na,cat\nb,{missing}\nc,dog\nd,{missing}")
    assert learn(table) == {"a": "cat", "c": "dog"}
    assert "counts as no label; such rows are left out (2 of 4)" in str(recwarn[0].message)


def test_a_list_of_0_and_1_marks_positions(learn, write):
    table = write("a.csv", 'text,label\na,"[1, 0, 0]"\nb,[0. 0. 1.]\nc,"[0,1,0]"')
    assert learn(table, multi_label=True) == {"a": ("0",), "b": ("2",), "c": ("1",)}
    assert learn(table) == {"a": "0", "b": "2", "c": "1"}


def test_a_name_without_a_suffix_finds_its_only_picture(photos, pixel_encoder, write):
    folder = photos("train", COLORS, n=1)
    (folder / "cat/0.png").rename(folder / "a.png")
    (folder / "dog/0.png").rename(folder.parent / "b.PNG")
    table = write("t.csv", "image,label\na,cat\nb,dog")
    names = fewshot.fit(table, encoder=pixel_encoder).examples.names
    assert names == [str(folder / "a.png"), str(folder.parent / "b.PNG")]

    (folder.parent / "test").mkdir()
    Image.new("L", (4, 4)).save(folder.parent / "test/a.png")
    with pytest.raises(FileNotFoundError, match="write the whole path"):
        fewshot.fit(table, encoder=pixel_encoder)
    table = write("t.csv", "image,label\ntrain/a,cat\nb,dog")
    assert fewshot.fit(table, encoder=pixel_encoder).examples.names == names


def make_workbook(*rows):
    workbook = pytest.importorskip("openpyxl").Workbook()
    for row in [("text", "label"), *rows]:
        workbook.active.append(row)
    return workbook


def test_a_workbooks_control_codes_are_decoded(learn, tmp_path):
    make_workbook(("my_x000B_card", "card"), ("a", "loan")).save(tmp_path / "a.xlsx")
    assert learn(tmp_path / "a.xlsx") == {"my\vcard": "card", "a": "loan"}


def test_a_far_cell_with_only_a_format_costs_no_memory(learn, tmp_path):
    workbook = make_workbook(("a", "card"), ("b", "loan"))
    workbook.active.cell(20_000, 30).number_format = "0.00"
    workbook.save(tmp_path / "a.xlsx")
    learn(tmp_path / "a.xlsx")  # The first call imports modules, which would count as memory.
    tracemalloc.start()
    try:
        assert learn(tmp_path / "a.xlsx") == {"a": "card", "b": "loan"}
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000


# Folders


def test_a_folder_of_unlabelled_files_is_no_class(photos, pixel_encoder, recwarn):
    folder = photos("cvat", COLORS | {"no_label": (9, 9, 9)}, n=2)
    assert fewshot.fit(folder, encoder=pixel_encoder).classes == ["cat", "dog"]
    assert "no_label is not a class" in str(recwarn[0].message)
    assert "2 in all" in str(recwarn[0].message)


def test_folders_may_not_be_nested_without_end(photos, pixel_encoder):
    folder = photos("deep", {"cat": COLORS["cat"], "dog" + "/d" * 110: COLORS["dog"]}, n=1)
    with pytest.raises(ValueError, match="more than 100 levels"):
        fewshot.fit(folder, encoder=pixel_encoder)


@pytest.mark.parametrize(
    ("name", "cause"), [("a.pt", "a model"), ("a.wav", "sound"), ("a.eml", "a document")]
)
def test_a_file_of_another_sort_is_named_as_such(name, cause, text_model, photos, pixel_encoder):
    photo_model = fewshot.fit(photos("photos", COLORS), encoder=pixel_encoder)
    folder = photos("other", {"one": (0, 0, 0), "two": (0, 0, 0)}, n=0)
    for label in ("one", "two"):
        (folder / label / name).write_text(name)
    for path in (folder, folder / "one" / name):
        for model in (text_model, photo_model):
            with pytest.raises(ValueError, match=cause):
                model.predict(path)
            with pytest.raises(ValueError, match=cause):
                fewshot.fitting.add(model, path)


# doccano and Prodigy


def test_doccanos_empty_lists_are_ambiguous_for_several_labels(learn, write):
    def export(key):
        records = [{"id": 1, "text": "a", key: ["card"]}, {"id": 2, "text": "b", key: []}]
        return write("a.json", records)

    with pytest.raises(ValueError, match="nobody has labelled"):
        learn(export("label"), multi_label=True)
    assert learn(export("labels"), multi_label=True) == {"a": ("card",), "b": ()}


def test_a_fasttext_label_that_seems_to_hold_a_space_is_refused(learn, write):
    texts = ("where is it", "it was stolen", "I cannot find it")
    lines = [f"__label__card lost {text}" for text in texts] + ["__label__loan how much"]
    with pytest.raises(ValueError, match="label 'card' starts with 'lost'"):
        learn(write("a.txt", "\n".join(lines)))


def test_prodigys_yes_or_no_gives_two_classes(learn, write):
    answers = {"a": "accept", "b": "reject", "c": "accept"}
    records = [{"text": text, "label": "SPAM", "answer": each} for text, each in answers.items()]
    assert learn(write("a.json", records)) == {"a": "SPAM", "b": "not SPAM", "c": "SPAM"}


def test_prodigys_numbered_options_are_named_by_their_texts(learn, write):
    task = {"options": [{"id": 0, "text": "card"}, {"id": 1, "text": "loan"}], "answer": "accept"}
    records = [task | {"text": "a", "accept": [1]}, task | {"text": "b", "accept": [0]}]
    assert learn(write("a.json", records)) == {"a": "loan", "b": "card"}


# Label Studio


def full_export(**annotations):
    """Return tasks for these texts. Each was imported with a label that is out of date."""
    return [
        {"id": number, "data": {"text": text, "label": "old"}, "annotations": made}
        for number, (text, made) in enumerate(annotations.items())
    ]


def chosen(**value):
    return {"result": [{"from_name": "label", "value": value}]}


def test_a_path_in_a_taxonomy_is_one_label(learn, write):
    tasks = full_export(a=[chosen(taxonomy=[["bank", "card"]])], b=[chosen(taxonomy=[["shop"]])])
    assert learn(write("a.json", tasks)) == {"a": "bank > card", "b": "shop"}


@pytest.mark.parametrize("second", ["loan", "card", "new loan"])
def test_a_column_that_may_have_been_imported_is_not_taken_for_the_choice(second, learn, write):
    header = "annotation_id,annotator,label,topic,text"
    flat = write("a.csv", f"{header}\n1,1,old,card,a\n2,1,x,{second},b")
    with pytest.raises(ValueError, match="'label' and 'topic'"):
        learn(flat)
    assert learn(fewshot.read_table(flat, label_column="topic")) == {"a": "card", "b": second}


EXPORTS_OF_ONE_PROJECT = {
    "full.json": full_export(
        a=[chosen(choices=["card"])],
        b=[chosen(choices=["loan"]), chosen(choices=["card"]) | {"skipped": True}],
        nothing=[{"result": []}],
        waiting=[],
    ),
    "min.json": [
        {"id": 0, "text": "a", "label": "card", "annotator": 1, "annotation_id": 1},
        {"id": 1, "text": "b", "label": "loan", "annotator": 1, "annotation_id": 2},
        {"id": 2, "text": "nothing", "annotator": 1, "annotation_id": 3},
        {"id": 3, "text": "waiting", "label": "old", "annotator": None, "annotation_id": None},
    ],
    "flat.csv": "_data_label,annotation_id,annotator,id,label,text\n"
    "old,1,1,0,card,a\nolder,2,1,1,loan,b\nold,3,1,2,,nothing\nold,,,3,,waiting",
}


@pytest.mark.filterwarnings("ignore:.*such rows are left out")
@pytest.mark.parametrize("name", EXPORTS_OF_ONE_PROJECT)
def test_an_empty_annotation_means_no_label_and_a_task_without_one_is_left_out(name, learn, write):
    path = write(name, EXPORTS_OF_ONE_PROJECT[name])
    assert learn(path, multi_label=True) == {"a": ("card",), "b": ("loan",), "nothing": ()}
    assert learn(path) == {"a": "card", "b": "loan"}


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_csv_leaves_out_open_tasks_and_those_whose_annotators_disagree(
    multi_label, learn, write, recwarn
):
    rows = ["1,1,1,card,a", "2,2,1,card,a", "3,1,2,loan,b", "4,1,3,card,c", "5,2,3,loan,c"]
    text = "\n".join(["annotation_id,annotator,id,label,text", *rows, ",,4,loan,waiting"])
    assert set(learn(write("a.csv", text), multi_label=multi_label)) == {"a", "b"}
    notes = " ".join(str(note.message) for note in recwarn)
    assert "annotations that disagree" in notes and "has no annotation" in notes


@pytest.mark.filterwarnings("ignore:.*such rows are left out")
def test_prodigys_answers_count_in_a_csv_too(learn, write):
    text = "text,label,answer\na,SPAM,accept\nb,SPAM,reject\n"
    assert learn(write("a.csv", text)) == {"a": "SPAM", "b": "not SPAM"}
    assert learn(write("a.csv", text + "c,HAM,accept")) == {"a": "SPAM", "c": "HAM"}
    assert learn(write("a.csv", text + "c,HAM,later")) == {"a": "SPAM", "b": "SPAM", "c": "HAM"}


# Stray quotes and headers


@pytest.mark.parametrize(
    "text",
    [
        'id,text,label\n1,"lost card,\n2,need a loan,\n3,screen of 5",\n4,mortgage,',
        'name,text,label\nAnn,"lost card,\nBo,screen of 5",\nCy,mortgage,',
        'text,label\n"lost card,\nneed a loan,\nscreen of 5",\nmortgage,',
        'text\tnote\n"lost card\t\nscreen of 5"\t\nmortgage\t',
        'id, text\n1, "lost card\n2, need a loan\n3, screen of 5"\n4, mortgage',
        'name, text\nAnn, "lost card\nBo, screen of 5"\nCy, mortgage',
    ],
)
def test_stray_quotes_are_refused_beside_empty_cells_and_spaces(text, text_model, write):
    with pytest.raises(ValueError, match="line 2 opens a quote"):
        text_model.predict(write("a.csv", text))


@pytest.mark.parametrize(
    "text",
    [
        'text,label\n"Hi,\nmy card is lost",\nmortgage,',
        'text,label\n"Hi,\nmy card is lost\nThanks,\nBo",\nmortgage,',
        'text,label\n"Hi,\nmy card is lost,\nthanks",\n"well, a loan",',
        'text,label\n"Hi,\nmy card is lost,\nthanks",card\nmortgage,loan',
        'id,text,label\n1,"Hi,\nmy card is lost,\nthanks",\n2,mortgage,',
        'id, text\n1, "Hi Ann\nwell, it came"\n2, mortgage',
    ],
)
def test_a_letter_is_one_text(text, text_model, write):
    assert len(text_model.predict(write("a.csv", text))) == 2


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("Feedback\nmy card is lost\nQuestion\nI need a loan", "Feedback"),
        ("id,subject\n1,Question\n2,my card is lost\n3,I need a loan", "subject"),
        ("Feedback,note\nmy card is lost,\nQuestion,\nI need a loan,", "Feedback"),
    ],
)
def test_a_row_of_data_does_not_become_the_header(text, column, text_model, write):
    path = write("a.csv", text)
    with pytest.raises(ValueError, match=r"look like data.*--text-column"):
        text_model.predict(path)
    assert len(text_model.predict(fewshot.read_table(path, text_column=column))) == 3


@pytest.mark.filterwarnings("ignore:.*is taken for the header")
@pytest.mark.parametrize(
    "text",
    [
        "Our messages\nQuestion\na\nb",
        "Our messages\nExported today\n\nQuestion\na\nb",
        "Our messages\nExported today\nname,Question\nAnn,a\nBo,b",
        "Exported,today\nBy,Ann\nid,Question\n1,a\n2,b",
        "Exported,today\nBy,Ann\ntext,label\na,x\nb,y",
    ],
)
def test_a_title_above_the_header_is_left_out(text, text_model, write):
    assert [answer.text for answer in text_model.answers(write("a.csv", text))] == ["a", "b"]


# Lists and columns of labels


def write_labels(write, *cells):
    rows = [f"{text}\t{cell}" for text, cell in zip("abc", cells, strict=True)]
    return write("a.tsv", "\n".join(["text\tlabel", *rows]))


@pytest.mark.parametrize(
    "cells",
    [
        ("[np.str_('0'), np.str_('2')]", "[np.str_('1')]", "[]"),
        ("[np.int64(0), np.int64(2)]", "[np.int64(1)]", "[]"),
        ("(1, 0, 1)", "(0, 1, 0)", "(0, 0, 0)"),
        ("[True, False, True]", "[false, true, false]", "[np.False_, np.False_, np.False_]"),
        ("1,0,1", "0,1,0", "0,0,0"),
        ("[1, 0, 1]", "[0, 1, 0]", "[]"),
        ("{'0', '2'}", "{'1'}", "set()"),
        ("(0, 2)", "(1,)", "()"),
    ],
)
def test_a_list_is_read_however_python_wrote_it(cells, learn, write):
    labels = learn(write_labels(write, *cells), multi_label=True)
    assert labels == {"a": ("0", "2"), "b": ("1",), "c": ()}


@pytest.mark.parametrize(
    ("cells", "multi_label", "cause"),
    [
        (("[cat, dog]", "[cat]", "[dog]"), True, "write a list with quotes"),
        (("[cat, dog]", "[cat]", "[dog]"), False, "has several labels"),
        (("[1, 0, 0]", "[0, 1]", "[1]"), True, "equally long"),
    ],
)
def test_a_list_that_cannot_be_read_is_refused(cells, multi_label, cause, learn, write):
    with pytest.raises(ValueError, match=cause):
        learn(write_labels(write, *cells), multi_label=multi_label)


def test_names_with_brackets_and_the_labels_0_and_1_are_not_such_lists(learn, write):
    names = ("(0, 5]", "1,0", "[unknown]")
    assert tuple(learn(write_labels(write, *names)).values()) == names
    labels = learn(write_labels(write, "0,1", "1", "tax (EU),0"), multi_label=True)
    assert labels == {"a": ("0", "1"), "b": ("1",), "c": ("0", "tax (EU)")}


@pytest.mark.parametrize("multi_label", [False, True])
def test_roboflows_column_of_unlabelled_pictures_is_no_class(multi_label, photos, pixel_encoder):
    folder = photos("export", {"train": (99, 0, 0)}, n=3) / "train"
    rows = ["filename, Unlabeled, cat, dog", "0.png, 1, 0, 0", "1.png, 0, 1, 0", "2.png, 0, 0, 1"]
    (folder / "_classes.csv").write_text("\n".join(rows))
    with pytest.warns(UserWarning, match="a 1 under 'Unlabeled'"):
        model = fewshot.fit(folder, encoder=pixel_encoder, multi_label=multi_label)
    assert model.classes == ["cat", "dog"]


def test_one_column_of_0_and_1_among_others_is_not_taken_for_the_labels(learn, write):
    table = write("a.csv", "text,price,target\na,1,0\nb,1,1")
    with pytest.raises(ValueError, match="rename 'target'"):
        learn(table, multi_label=True)
    assert learn(table) == {"a": "0", "b": "1"}
    table = write("a.csv", "id,text,target\n0,a,0\n1,b,1")
    assert learn(table, multi_label=True) == {"a": ("0",), "b": ("1",)}


# Masks


def save_pictures(folder, pattern, *, are_masks=False):
    for number in range(3):
        path = folder / pattern.format(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = Image.effect_noise((64, 64), 40)
        if are_masks:
            picture = Image.new("L", (64, 64))
            picture.paste(255, (8, 8, 24 + 8 * number, 40))
        picture.save(path)


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("cat/images/{}.jpg", "cat/labels/{}.png"),
        ("cat/frames/{}.png", "cat/masks/{}.jpg"),
        ("cat/{}.jpg", "cat/annotations/{}.png"),
        ("cat/{}.jpg", "cat/gt/{}.png"),
        ("cat/{}.jpg", "cat/mask_{}.png"),
        ("cat/{}_image.png", "cat/{}_mask.png"),
        ("cat/{}.jpg", "masks/{}.png"),
    ],
)
def test_masks_are_refused_wherever_they_lie(photo, mask, pixel_encoder, tmp_path):
    save_pictures(tmp_path, "dog/d{}.jpg")
    save_pictures(tmp_path, photo)
    save_pictures(tmp_path, mask, are_masks=True)
    for fit in (fewshot.fit, fewshot.anomalies.fit):
        with pytest.raises(ValueError, match="a picture and its mask"):
            fit(tmp_path, encoder=pixel_encoder)


@pytest.mark.filterwarnings("ignore:.*count only once")
@pytest.mark.parametrize("are_drawings", [False, True])
def test_a_class_may_be_called_masks(are_drawings, pixel_encoder, tmp_path):
    for pattern in ("hats/{}.png", "masks/{}.png", "masks/mask_{}.png"):
        save_pictures(tmp_path, pattern, are_masks=are_drawings)
    if are_drawings:  # The same drawing must not be in both classes.
        for path in tmp_path.glob("hats/*"):
            Image.open(path).point(lambda value: value // 2).save(path)
    assert fewshot.fit(tmp_path, encoder=pixel_encoder).classes == ["hats", "masks"]
