"""The anomaly detector: an encoder, a bank of good patches, and a threshold."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import Self

from fewshot._core import check_images
from fewshot._data import Batch, Items, LabelSet, require_kind
from fewshot._display import Table, tabulate_first
from fewshot._fitted import FittedModel, Solution, Source, State, find_examples
from fewshot._media import IMAGES, Preprocess, tile_of
from fewshot._rules import DefectRule, Inspection
from fewshot._tiles import TILES_AT_ONCE, cut_tiles, join_heatmaps, stack_heatmaps
from fewshot._validation import Label, PathLike, check_share, warn
from fewshot.anomalies._bank import DEFECT, GOOD, Bank, align_depths, make_outlines
from fewshot.anomalies._good_pictures import MixedPictures, open_defects, open_good_pictures
from fewshot.anomalies._report import Report, find_good_label, make_report
from fewshot.anomalies._scorer import PatchScorer
from fewshot.anomalies._threshold import (
    MIN_SCORES_FOR_CURVE,
    describe_false_alarms,
    estimate_threshold,
    mark_odd,
    warn_of_few_parts,
)
from fewshot.encoders import FeatureMaps, embed_grids

_State = State[Bank, PatchScorer, DefectRule]
DEFAULT_FALSE_ALARMS = 0.05
# The earliest of a pretrained model's four depths is left out, because it makes the scores worse.
_N_DEPTHS = 3
_MIN_PICTURES_FOR_SUSPECTS = 4
# A single picture is compared with changed copies. Each has a turn in degrees, a zoom, and a factor
# on the contrast.
_CHANGES = ((4, 1.0, 0.85), (-4, 1.0, 1.15), (2, 0.95, 1.0), (-2, 1.05, 1.0))


class AnomalyDetector(FittedModel[Bank, PatchScorer, DefectRule]):
    """Fails a picture if some place in it looks unlike every place in the good pictures.

    Make a detector with :func:`fewshot.anomalies.fit`. Each of its ``answers`` is an
    :class:`Inspection`. In the methods, ``inputs`` is a folder, a
    table, a list of files or Pillow images, a data set, or a ``(B, C, H, W)`` tensor. They all work
    in batches, in eval mode and without gradients, except for :meth:`forward`.

    Args:
        encoder: Anything that :class:`fewshot.encoders.FeatureMaps` accepts. Its ``preprocess`` is
            used as it is, while ``fit`` first makes it read whole pictures.
        false_alarms: The share of good pictures that may fail.
    """

    examples_type = Bank
    rule_type = DefectRule
    needs_labels = False

    encoder: FeatureMaps

    def __init__(self, encoder: nn.Module, *, false_alarms: float = DEFAULT_FALSE_ALARMS) -> None:
        super().__init__(encoder)
        self.encoder = FeatureMaps(encoder)
        self.false_alarms = false_alarms

    @property
    def false_alarms(self) -> float:
        """The share of good pictures that may fail. Changing it moves the threshold."""
        return self._false_alarms

    @false_alarms.setter
    def false_alarms(self, share: float) -> None:
        check_share("false_alarms", share, DEFAULT_FALSE_ALARMS)
        with self._changing():
            self._false_alarms = float(share)
            state = self._state
            if state is not None:
                self._swap(replace(state, rule=self._make_rule(state.examples, state.scorer, None)))

    @property
    def threshold(self) -> float:
        """The score above which a picture fails.

        Each good picture is scored by the patches of the others. The threshold is the value that
        the share ``false_alarms`` of such scores should exceed. One or two odd pictures do not
        count.
        """
        return self.rule.threshold

    # Learning.

    def add(  # type: ignore[override]
        self,
        good: object = None,
        *,
        defects: object = None,
        false_alarms: float | None = None,
        progress: bool = False,
    ) -> Self:
        """Learn more good pictures or defects, and set the threshold again.

        A picture that the detector already has counts only once. By default, ``false_alarms`` stays
        what it was. If adding fails, nothing changes.
        """
        share = self.false_alarms if false_alarms is None else false_alarms
        check_share("false_alarms", share, DEFAULT_FALSE_ALARMS)
        defect_items = None if defects is None else open_defects(defects, self._kind)
        with self._changing():
            bank = self.examples
            if good is not None or defects is None:
                bank = self._add_good(bank, open_good_pictures(good, self._kind), progress)
            if defect_items is not None:
                if len(bank.good) < 2:
                    raise ValueError("learning defects needs at least 2 good pictures; pass more")
                bank = self._add_pictures(bank, defect_items, DEFECT, progress)
            self._learn_anew(bank, share)
        warn_of_few_parts(len(bank.good), bank.count_parts(), share)
        return self

    def _add_pictures(self, known: Bank, items: Items, label: LabelSet, progress: bool) -> Bank:
        return self._add_new(
            known, _label_all(items, label), None, relabel=False, progress=progress
        )

    def _add_good(self, known: Bank, items: Items, progress: bool) -> Bank:
        bank = self._add_pictures(known, items, GOOD, progress)
        if len(bank.labels) != 1 or known.labels:
            return bank
        # The only picture has no other picture to be scored by, so changed copies stand in.
        batches = self._load(items).batches(self._find_device())
        pictures: Any = next(batches).inputs
        copies = _make_changed_copies(pictures[:1])
        ((_, embeddings, _),) = self.embed_all(bank, self._load(copies, len(copies)))
        return bank.scored_by_copies(embeddings.flatten(0, 1).flatten(1, 2))

    def _learn_anew(self, bank: Bank, false_alarms: float) -> None:
        """Learn from changed pictures, by which the scores of any checked ones no longer hold."""
        if bank.checked_good and bank.contents != self.examples.contents:
            warn(
                "the threshold is now set from the good pictures again, and not from the checked "
                "ones; run fewshot calibrate to use those"
            )
            bank = replace(bank, checked_good=(), checked_defects=(), n_checked_parts=0)
        earlier_share = self._false_alarms
        self._false_alarms = float(false_alarms)
        try:
            self._learn(bank, None)
        except BaseException:
            self._false_alarms = earlier_share
            raise

    def remove(self, examples: PathLike | Sequence[PathLike]) -> Self:
        """Forget good pictures or known defects, as :func:`fewshot.fitting.remove` does.

        A good picture's patches have displaced those of other pictures. So if one is removed, the
        files of the other pictures are read again.
        """
        given = [examples] if isinstance(examples, str | os.PathLike) else examples
        with self._changing():
            known = self.get_state().examples
            positions = find_examples(known, given, require_kind(self._kind))
            bank = known.without(positions)
            if len(bank.good) < (2 if bank.defects else 1):
                raise ValueError("removing these would leave too few good pictures; fit again")
            if not positions.isdisjoint(known.good):
                bank = self._read_again(bank)
            self._learn_anew(bank, self.false_alarms)
        return self

    def _read_again(self, stale: Bank) -> Bank:
        good, defects = (
            Items([_find_file(stale.sources[position]) for position in positions], self._kind)
            for positions in (stale.good, stale.defects)
        )
        bank = self._add_good(self._start_examples(), good, progress=False)
        if stale.defects:
            bank = self._add_pictures(bank, defects, DEFECT, progress=False)
        return replace(bank, checked_good=stale.checked_good)

    def calibrate(
        self,
        inputs: object,
        labels: object = None,
        *,
        false_alarms: float | None = None,
        progress: bool = False,
    ) -> Self:
        """Set the threshold from checked pictures, without adding them.

        ``inputs`` are good pictures that the detector has not seen, or else labelled pictures as
        for :meth:`report`. The threshold holds until the detector's own pictures change.
        """
        share = self.false_alarms if false_alarms is None else false_alarms
        check_share("false_alarms", share, DEFAULT_FALSE_ALARMS)
        with self._changing():
            state = self.get_state()
            items, good_label = self._open_checked(state.examples, inputs, labels)
            good, defects, outlines = self._score_checked(state, items, good_label, progress)
            n_parts = state.examples.count_parts_among(torch.stack(outlines)) if good else 0
            if n_parts < MIN_SCORES_FOR_CURVE:
                raise ValueError(
                    f"calibrating needs at least {MIN_SCORES_FOR_CURVE} good pictures that the "
                    f"detector has not seen, got {n_parts} if near copies count once; check more "
                    "parts"
                )
            bank = replace(
                state.examples, checked_good=good, checked_defects=defects, n_checked_parts=n_parts
            )
            self._learn_anew(bank, share)
        warn_of_few_parts(len(good), n_parts, share)
        return self

    def _score_checked(
        self, state: _State, items: Items, good_label: object, progress: bool
    ) -> tuple[list[float], list[float], list[Tensor]]:
        """Return the good pictures' scores, the defects' scores and the good pictures' outlines."""
        good, defects, outlines = [], [], []
        loader = self._load(items, progress=progress)
        for _, new, does_count in self._read_test(state.examples, loader):
            scores = self.measure(state, new.embeddings)["scores"].tolist()
            pictures = zip(new.labels, scores, make_outlines(new.embeddings), strict=True)
            for label, score, outline in compress(pictures, does_count):
                if label == good_label:
                    good.append(score)
                    outlines.append(outline)
                else:
                    defects.append(score)
        return good, defects, outlines

    def _open_checked(self, known: Bank, inputs: object, labels: object) -> tuple[Items, object]:
        """Return pictures with their labels, and the label of the good ones."""
        if labels is None:
            with suppress(MixedPictures):
                return _label_all(open_good_pictures(inputs, self._kind), GOOD), GOOD
        return self._open_test(known, inputs, labels)

    def _open_test(self, known: Bank, inputs: object, labels: object) -> tuple[Items, Label]:
        items = self._open_labelled(known, inputs, labels)
        if items.labels is None:
            raise TypeError("labels is missing; pass one label for each picture of the DataLoader")
        return items, find_good_label(items.labels)

    def suspects(self) -> list[tuple[str | int, float]]:
        """List the good pictures that look defective, the worst first, each with its score.

        A picture is named by its path, or else by its position among the pictures. It is a suspect
        if it scores far higher than most good pictures do. A defect among the good pictures lets
        similar defects pass.
        """
        state = self.get_state()
        bank = state.examples
        scores, _ = state.scorer.score_left_out()
        if len(scores) < _MIN_PICTURES_FOR_SUSPECTS:
            return []
        odd = compress(zip(scores, bank.good, strict=True), mark_odd(np.array(scores)))
        return [
            (bank.name_at(position) or position, score) for score, position in sorted(odd)[::-1]
        ]

    # Predicting.

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ``(B,)`` scores and ``(B, H, W)`` heat maps of ``(B, C, H, W)`` images."""
        state = self.get_state()
        outputs = self.measure(state, self.embed_batch(state.examples, images))
        maps = outputs["heatmaps"]
        if maps.shape[1] != images.shape[2]:
            joined = [_join(each, images) for each in maps.numpy(force=True)]
            maps = torch.from_numpy(np.stack(joined)).to(maps)
        return outputs["scores"], maps

    def predict(self, inputs: object, *, progress: bool = False) -> Tensor:
        """Return ``(B,)`` booleans, which are true for the pictures with a defect."""
        state = self.get_state()
        return self._decide_all(state, state.rule, self._load(inputs, progress=progress))

    def anomaly_scores(self, inputs: object, *, progress: bool = False) -> Tensor:
        """Return ``(B,)`` scores from 0 to 2. A higher score means a more unusual picture."""
        return self._measure_all(self.get_state(), self._load(inputs, progress=progress), "scores")

    def heatmaps(self, inputs: object, *, progress: bool = False) -> Tensor:
        """Return ``(B, H, W)`` maps of how unusual each place is, in the unit of the scores.

        A map covers the whole upright picture. All maps have the size to which the first picture is
        scaled. Stretch a map to its picture's shape, as :func:`draw_heatmap` does.
        """
        state = self.get_state()
        loader = self._load(inputs, progress=progress)
        loader.check_order()
        maps = []
        for batch, embeddings, _ in self.embed_all(state.examples, loader):
            outputs = self.measure_for_rule(state, embeddings)
            maps += [_join(each, batch.inputs) for each in outputs["heatmaps"]]
        if not maps:
            return self.measure(state, state.examples.embed_nothing())["heatmaps"]
        return torch.from_numpy(stack_heatmaps(maps)).to(self._find_device())

    def _answer_batch(
        self,
        state: _State,
        rule: DefectRule,
        batch: Batch,
        embeddings: Tensor,
        names: Sequence[str | None],
    ) -> list[Inspection]:
        answers = super()._answer_batch(state, rule, batch, embeddings, names)
        return [replace(each, heatmap=_join(each.heatmap, batch.inputs)) for each in answers]

    def report(self, inputs: object, labels: object = None, *, progress: bool = False) -> Report:
        """Test the detector on labelled pictures of good parts and of defects.

        The label of the good pictures must be ``good``, ``ok``, ``pass`` or ``normal``. Every other
        label names a kind of defect.

        ``inputs`` may be a folder with a subfolder for each label, or a table. Otherwise, pass one
        of the ``labels`` for each picture. In MVTec's layout, the masks give the pixel AUROC.
        """
        state = self.get_state()
        items, good_label = self._open_test(state.examples, inputs, labels)
        results = self._test(state, state.rule, items, progress)
        return make_report(results, good_label, state.rule.threshold)

    # The parts that FittedModel asks for.

    def embed_layers(self, inputs: Any, n_items: int | None) -> list[Tensor]:
        """Return the ``(B, n, h, w, width)`` patches of the pictures' tiles, for each depth.

        :meta private:
        """
        side = tile_of(self.preprocess)
        tiles = [inputs] if side is None else cut_tiles(inputs, side)
        parts = []
        for start in range(0, len(tiles), TILES_AT_ONCE):
            some = tiles[start : start + TILES_AT_ONCE]
            grids = embed_grids(self.encoder, torch.stack(some, 1).flatten(0, 1))
            depths = align_depths(grids[-_N_DEPTHS:])
            parts.append([depth.unflatten(0, (inputs.shape[0], len(some))) for depth in depths])
        return [torch.cat(depth, 1) for depth in zip(*parts, strict=True)]

    def solve(self, examples: Bank) -> PatchScorer:
        return PatchScorer.solve(examples)

    def _build_scorer(self, examples: Bank, solution: Solution) -> PatchScorer:
        return PatchScorer(examples, solution)

    def _make_rule(
        self, examples: Bank, scorer: PatchScorer, earlier: DefectRule | None
    ) -> DefectRule:
        good, defects = scorer.score_left_out()
        n_parts = examples.count_parts_behind_threshold()
        if examples.checked_good:
            good = list(examples.checked_good)
            defects += examples.checked_defects
        threshold = estimate_threshold(good, self.false_alarms, n_parts, defects)
        return DefectRule(threshold, self.false_alarms)

    def summarize(self) -> list[str | Table]:
        bank = self.examples
        known = f"{len(bank.good)} good pictures"
        if bank.defects:
            known += f" and {len(bank.defects)} defects"
        return [
            f"The detector knows {known}. A picture fails if its score is above "
            f"{self.threshold:.3f}.",
            describe_false_alarms(bank.count_parts_behind_threshold(), self.false_alarms),
            *tabulate_first(
                "Check these good pictures, because they look defective. If one has a defect, take "
                "it out with --remove",
                ["picture", "score"],
                [[name, f"{score:.3f}"] for name, score in self.suspects()],
            ),
        ]

    def _start_examples(self) -> Bank:
        preprocess = self.preprocess
        if not isinstance(preprocess, Preprocess) or preprocess.tile is None:
            return Bank()
        return Bank(input_shape=[preprocess.channels, preprocess.tile, preprocess.tile])

    def _open_examples(self, known: Bank, source: Any, labels: object) -> Items:
        """Leave the pictures as they are, because each caller has opened and labelled them."""
        return source

    def _check_inputs(self, known: Bank, inputs: Any) -> None:
        check_images(inputs, None)
        preprocess = self.preprocess
        expected = f"shape {known.input_shape}"
        fits = known.input_shape in (None, list(inputs.shape[1:]))
        if isinstance(preprocess, Preprocess) and preprocess.tile is not None:
            expected = f"a shorter side of {preprocess.size}"
            is_one_tile = list(inputs.shape[2:]) == [preprocess.tile] * 2  # as in an export
            fits = is_one_tile or min(inputs.shape[2:]) == preprocess.size
        if not fits:
            raise ValueError(
                f"the pictures have shape {list(inputs.shape[1:])}, but the good pictures had "
                f"{expected}, so their scores cannot be compared; resize them"
            )

    def _describe_settings(self) -> dict[str, Any]:
        return {"false_alarms": self.false_alarms}

    def _restore_settings(self, settings: Mapping[str, Any]) -> None:
        self._false_alarms = settings["false_alarms"]


def _label_all(items: Items, label: LabelSet) -> Items:
    """Give every picture one label. A ``DataLoader``'s pictures need none, as they are all good."""
    return items if items.count is None else replace(items, labels=[label] * items.count)


def _join(maps: Any, pictures: Any) -> NDArray[np.float32]:
    """Turn the maps of a picture's tiles, which lie below each other, into the picture's map."""
    height, width = pictures.shape[2:]
    side = maps.shape[1]
    if len(maps) == height:  # Tiles overlap, so the maps of several would be higher than this.
        return maps.astype(np.float32)
    return join_heatmaps(maps.reshape(-1, side, side), (height, width))


def _make_changed_copies(picture: Tensor) -> Tensor:
    """Map a ``(1, C, H, W)`` picture to copies that differ as two photos of one part might."""
    height, width = picture.shape[2:]
    copies = []
    for degrees, zoom, contrast in _CHANGES:
        # A long picture is turned less, so that its ends move no farther than those of a square.
        angle = math.radians(degrees) * min(height, width) / max(height, width)
        cos = zoom * math.cos(angle)
        sin = zoom * math.sin(angle)
        matrix = picture.new_tensor(
            [[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]]
        )
        grid = functional.affine_grid(matrix, list(picture.shape), align_corners=False)
        moved = functional.grid_sample(
            picture, grid, padding_mode="reflection", align_corners=False
        )
        copies.append(torch.lerp(moved.mean(), moved, contrast))
    return torch.cat(copies)


def _find_file(source: Source | None) -> str:
    """Return the path of a picture that the detector has learned, if that file is unchanged."""
    name = None if source is None else source.name
    if source is not None and name is not None and os.path.isfile(name):
        is_unchanged = source.digest in (None, Source.of(name, IMAGES).digest)
        if is_unchanged:
            return name
    raise ValueError(
        "to forget a good picture, the detector reads the others again, but "
        f"{name or 'one of them'} is not a known file with the content that it had; put it back "
        "or remove it too, and keep the list of examples beside the model file"
    )
