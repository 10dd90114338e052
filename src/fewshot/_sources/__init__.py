"""Private: listing the items in folders and tables. It needs no torch.

Start with ``_listing.py``, which takes any path and holds all that concerns folders.

A table passes through four steps. ``_cells.py`` and ``_workbook.py`` read its cells, and
``_records.py`` gives every format the same form. ``_columns.py`` chooses the columns, and
``_table.py`` makes the rows, with the labels that ``_labels.py`` reads and checks.

``_quotes.py`` notices rows that stray quotes have pulled into one cell. ``_masks.py`` notices
segmentation masks that lie among the pictures.
"""

from fewshot._sources._cells import (
    format_csv_row as format_csv_row,
    from_cell as from_cell,
    is_table_file as is_table_file,
    read_cells as read_cells,
    read_text as read_text,
    refuse_other_file as refuse_other_file,
    to_cell as to_cell,
)
from fewshot._sources._columns import (
    is_label_column as is_label_column,
    kind_of_files as kind_of_files,
    text_column as text_column,
)
from fewshot._sources._labels import (
    UNLABELLED_FOLDER as UNLABELLED_FOLDER,
    folder_name_of as folder_name_of,
    label_meaning as label_meaning,
)
from fewshot._sources._listing import (
    ROBOFLOW_TABLE as ROBOFLOW_TABLE,
    describe_columns as describe_columns,
    expand_paths as expand_paths,
    find_files as find_files,
    find_table as find_table,
    holds_items as holds_items,
    items_in as items_in,
    kind_in as kind_in,
    kind_in_pool as kind_in_pool,
    labelled_files as labelled_files,
    labelled_rows as labelled_rows,
    list_examples as list_examples,
    rows_in as rows_in,
    splits_in as splits_in,
    subfolders as subfolders,
    training_split_of as training_split_of,
)
from fewshot._sources._masks import refuse_masks as refuse_masks
from fewshot._sources._records import find_tool_columns as find_tool_columns
from fewshot._sources._table import (
    TEXT_COLUMNS as TEXT_COLUMNS,
    Row as Row,
    Table as Table,
    as_table as as_table,
    column_arguments as column_arguments,
    named_text_columns as named_text_columns,
    read_table as read_table,
    table_rows as table_rows,
    with_default_text_columns as with_default_text_columns,
    with_several_labels as with_several_labels,
)
