"""Modules that map a batch to ``(B, D)`` embeddings, or to ``(B, P, D)`` feature maps."""

from typing import TYPE_CHECKING

from fewshot._lazy import export_lazily

# The names that are not in __all__ are not public. They are for fewshot's other packages.
if TYPE_CHECKING:
    from fewshot.encoders._bfloat16 import has_fast_bfloat16 as has_fast_bfloat16
    from fewshot.encoders._built_in import select_weights as select_weights
    from fewshot.encoders._contract import (
        Contract,
        contract_of,
        declare,
        innermost_encoder as innermost_encoder,
        snapshot_contract as snapshot_contract,
    )
    from fewshot.encoders._conv4 import (
        Conv4Encoder,
        as_maps as as_maps,
        pools_by_mean as pools_by_mean,
    )
    from fewshot.encoders._feature_maps import (
        FeatureMaps,
        embed_grid as embed_grid,
        embed_grids as embed_grids,
        flatten_grid as flatten_grid,
        gives_feature_maps as gives_feature_maps,
    )
    from fewshot.encoders._layers import (
        average_pieces as average_pieces,
        embed_layers as embed_layers,
        embed_names as embed_names,
    )
    from fewshot.encoders._loading import (
        describe_origin as describe_origin,
        list_architectures as list_architectures,
        load_encoder,
        pack as pack,
        unpack as unpack,
    )
    from fewshot.encoders._pretrained import PretrainedEncoder
    from fewshot.encoders._resnet12 import ResNet12Encoder
    from fewshot.encoders._scaled_columns import ScaledColumns as ScaledColumns
    from fewshot.encoders._sound_encoder import SoundEncoder
    from fewshot.encoders._standardized import Standardized
    from fewshot.encoders._text_encoder import TextEncoder
else:
    # Someone who uses only Conv4Encoder then loads no reader of files and no pretrained model.
    __getattr__, __dir__ = export_lazily(
        __name__,
        {
            "_bfloat16": ["has_fast_bfloat16"],
            "_built_in": ["select_weights"],
            "_contract": [
                "Contract",
                "contract_of",
                "declare",
                "innermost_encoder",
                "snapshot_contract",
            ],
            "_conv4": ["Conv4Encoder", "as_maps", "pools_by_mean"],
            "_feature_maps": [
                "FeatureMaps",
                "embed_grid",
                "embed_grids",
                "flatten_grid",
                "gives_feature_maps",
            ],
            "_layers": ["average_pieces", "embed_layers", "embed_names"],
            "_loading": ["describe_origin", "list_architectures", "load_encoder", "pack", "unpack"],
            "_pretrained": ["PretrainedEncoder"],
            "_resnet12": ["ResNet12Encoder"],
            "_scaled_columns": ["ScaledColumns"],
            "_sound_encoder": ["SoundEncoder"],
            "_standardized": ["Standardized"],
            "_text_encoder": ["TextEncoder"],
        },
    )

__all__ = [
    "Contract",
    "Conv4Encoder",
    "FeatureMaps",
    "PretrainedEncoder",
    "ResNet12Encoder",
    "SoundEncoder",
    "Standardized",
    "TextEncoder",
    "contract_of",
    "declare",
    "load_encoder",
]
