"""Private: the kinds of input, such as images and texts. This package needs no torch.

Importing the file of a kind registers that kind.
"""

from fewshot._media._decoding import (
    OTHER_FORMATS as OTHER_FORMATS,
    as_seen as as_seen,
    find_white_level as find_white_level,
    have_one_size as have_one_size,
    missing_image_error as missing_image_error,
    read_image as read_image,
)
from fewshot._media._frames import (
    NUMERIC_DTYPES as NUMERIC_DTYPES,
    is_frame as is_frame,
    list_numeric_columns as list_numeric_columns,
    read_measurements as read_measurements,
)
from fewshot._media._images import (
    IMAGES as IMAGES,
    Preprocess as Preprocess,
    as_picture as as_picture,
    read_picture as read_picture,
    resize_to_pixels as resize_to_pixels,
    tile_of as tile_of,
)
from fewshot._media._kind import (
    KINDS as KINDS,
    Batching as Batching,
    Kind as Kind,
    Preparation as Preparation,
    TuningPlan as TuningPlan,
    UnreadableFile as UnreadableFile,
    are_paths as are_paths,
    combine_unreadable as combine_unreadable,
    describe_preparation as describe_preparation,
    digest_bytes as digest_bytes,
    digest_text as digest_text,
    is_hidden_or_system as is_hidden_or_system,
    is_raw as is_raw,
    kind_of as kind_of,
    name_media as name_media,
    path_and_text as path_and_text,
    rebuild_preparation as rebuild_preparation,
    refuse_bare_text as refuse_bare_text,
    register as register,
)
from fewshot._media._read_ahead import read_ahead as read_ahead
from fewshot._media._sounds import (
    RATED_SOUNDS as RATED_SOUNDS,
    SOUNDS as SOUNDS,
    Resample as Resample,
    states_rate as states_rate,
)
from fewshot._media._texts import (
    CONTINUED as CONTINUED,
    TEXTS as TEXTS,
    TextFile as TextFile,
    TextNotes as TextNotes,
    Tokenize as Tokenize,
    Tokens as Tokens,
    group_by_length as group_by_length,
    is_unreadable_text as is_unreadable_text,
    look_foreign as look_foreign,
    pad_texts as pad_texts,
)
