"""A SentencePiece model as a `tokenizer.json`, so that training and the export need only that.

This is not left to transformers. Its `SpmConverter.converted`, the only converter that all
supported versions have, drops spaces that the model keeps, as in indented code.
`tests/data/test_tokenizers.py` shows the difference.
"""

import re
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from maester.errors import UserError, first_line

_SPACE = "▁"
_PROBE = " Two  spaces,\ta tab,\na new line: 12,345.6 naïve Ünï ﬁ 漢字 🙂 f(x) = y_1; the end. "


def convert_sentencepiece(path: Path) -> tuple[bytes, dict[str, str]]:
    """Returns the content of the `tokenizer.json`, and the special tokens by their roles."""
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    original: Any = SentencePieceProcessor()
    try:
        original.LoadFromFile(str(path))
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"tokenizer_name: {path} is not a SentencePiece model: {first_line(error)}"
        ) from None
    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    tokenizer = Tokenizer(_model(proto, original.unk_id()))
    tokenizer.normalizer = _normalizer(proto.normalizer_spec)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    prefix = [decoders.Strip(" ", left=1)] if proto.normalizer_spec.add_dummy_prefix else []
    tokenizer.decoder = decoders.Sequence([*steps, *prefix])
    special = [x.piece for x in proto.pieces if x.type in (x.CONTROL, x.UNKNOWN)]
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in special])
    if own := [x.piece for x in proto.pieces if x.type == x.USER_DEFINED]:
        pattern = "|".join(map(re.escape, sorted(own, key=len, reverse=True)))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")

    ids = {"bos": original.bos_id(), "eos": original.eos_id(), "unk": original.unk_id()}
    named = {f"{role}_token": original.id_to_piece(i) for role, i in ids.items() if i >= 0}
    if bos := named.get("bos_token"):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, ids["bos"])]
        )
    probe = _PROBE + " x".join(own[:20])
    if tokenizer.encode(probe, add_special_tokens=False).ids != original.encode(probe):
        raise UserError(
            f"tokenizer_name: {path} has options that Maester cannot reproduce. Give the "
            "tokenizer.json that its authors publish."
        )
    return tokenizer.to_str().encode(), named


def _model(proto: Any, unknown: int) -> Any:
    fallback = proto.trainer_spec.byte_fallback
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        return models.Unigram([(x.piece, x.score) for x in proto.pieces], unknown, fallback)
    # SentencePiece joins the neighbours whose union scores highest, however that is split.
    normal = {x.piece: x.score for x in proto.pieces if x.type == x.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(normal, key=lambda piece: -normal[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in normal and piece[cut:] in normal
    ]
    vocabulary = {x.piece: number for number, x in enumerate(proto.pieces)}
    unk = proto.pieces[unknown].piece
    whole = any(x.type == x.USER_DEFINED for x in proto.pieces)  # No merge leads to those.
    return models.BPE(
        vocabulary,
        merges,
        unk_token=unk,
        fuse_unk=True,
        byte_fallback=fallback,
        ignore_merges=whole,
    )


def _normalizer(spec: Any) -> Any:
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z"), ""))
        steps.append(normalizers.Replace(Regex("  +"), " "))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
