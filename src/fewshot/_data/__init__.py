"""Private: opening any source of items, and loading the items in batches for an encoder."""

from typing import TYPE_CHECKING

from fewshot._data._containers import (
    batch_size_for as batch_size_for,
    first_input as first_input,
)
from fewshot._data._data_sets import (
    FileDataset as FileDataset,
    preprocess_of as preprocess_of,
    unwrap_datasets as unwrap_datasets,
)
from fewshot._data._label_sets import (
    LabelSet as LabelSet,
    flatten_labels as flatten_labels,
    plain_labels as plain_labels,
)
from fewshot._data._labels import (
    Labelling as Labelling,
    class_names as class_names,
    labels_of as labels_of,
    named_labels_of as named_labels_of,
)
from fewshot._data._loader import (
    Batch as Batch,
    CollateFn as CollateFn,
    Collator as Collator,
    LabelReader as LabelReader,
    Loader as Loader,
    check_readable as check_readable,
)
from fewshot._data._open import (
    Items as Items,
    open_examples as open_examples,
    open_items as open_items,
    require_kind as require_kind,
)
from fewshot._data._parts import (
    check_parts as check_parts,
    label_keys as label_keys,
    raw_input as raw_input,
)
from fewshot._lazy import export_lazily

if TYPE_CHECKING:
    from fewshot._data._measurements import drop_ids as drop_ids
else:
    __getattr__, _ = export_lazily(__name__, {"_measurements": ["drop_ids"]})
