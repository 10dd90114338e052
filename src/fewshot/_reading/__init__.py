"""Private: finding and reading folders, tables, images and texts. It needs no torch."""

from fewshot._reading._ahead import read_ahead as read_ahead
from fewshot._reading._answer_rows import Answer as Answer, to_cell as to_cell
from fewshot._reading._class_folders import splits_in as splits_in
from fewshot._reading._columns import (
    Row as Row,
    read_table as read_table,
    text_column as text_column,
)
from fewshot._reading._finding import find_files as find_files, subfolders as subfolders
from fewshot._reading._images import (
    OTHER_FORMATS as OTHER_FORMATS,
    missing as missing,
    read_image as read_image,
    white_of as white_of,
)
from fewshot._reading._kinds import (
    Kind as Kind,
    Preparation as Preparation,
    UnreadableFile as UnreadableFile,
    describe_preparation as describe_preparation,
    is_litter as is_litter,
    is_raw as is_raw,
    kind_of as kind_of,
    path_and_text as path_and_text,
    rebuild_preparation as rebuild_preparation,
    unreadable_files as unreadable_files,
)
from fewshot._reading._listing import (
    are_paths as are_paths,
    holds_items as holds_items,
    items_in as items_in,
    kind_in as kind_in,
    labelled_files as labelled_files,
    labelled_rows as labelled_rows,
    rows_in as rows_in,
)
from fewshot._reading._pictures import (
    IMAGES as IMAGES,
    Preprocess as Preprocess,
    as_array as as_array,
    picture_of as picture_of,
    pixels as pixels,
)
from fewshot._reading._table import read_cells as read_cells, read_text as read_text
from fewshot._reading._texts import (
    TEXTS as TEXTS,
    Tokenize as Tokenize,
    Tokens as Tokens,
    by_length as by_length,
    count_cut as count_cut,
    padded as padded,
    warn_of_cut as warn_of_cut,
)
