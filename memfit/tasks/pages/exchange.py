"""Helps to go on from one of kraken's models, and to hand a model back."""

from memfit.errors import UserError, pasteable
from memfit.models.kraken_files import SEPARATORS
from memfit.models.transfer import Pretrained


def maps_for(own: list[str], given: Pretrained, resize: str) -> list[str]:
    """Return the maps of a run that starts from these weights. `own` are the data's."""
    earlier = given.class_names or []
    if earlier[:2] != SEPARATORS:
        return own
    new, gone = [n for n in own if n not in earlier], [n for n in earlier if n not in own]
    if (new or gone) and resize == "fail":
        raise UserError(
            f"The classes differ from those of {given.source}. Only in the data: "
            f"{', '.join(new) or 'none'}. Only in the model: {', '.join(gone) or 'none'}. "
            "Set pages.resize=union to keep both, or pages.resize=new for the data's alone."
            + _merging_advice(own, earlier)
        )
    kept = [name for name in earlier if name in own or resize == "union"]
    return kept + sorted(new, key=lambda name: name.startswith("region:"))


def _merging_advice(own: list[str], earlier: list[str]) -> str:
    """Where the model has one map of a kind, all the data's types of that kind can go into it."""
    merges, merged = [], set(own)
    for kind in ("line", "region"):
        theirs, ours = ([n for n in names if n.startswith(f"{kind}:")] for names in (earlier, own))
        if len(theirs) == 1 and ours and ours != theirs:
            merges.append(pasteable(f"pages.merge_{kind}s", theirs[0].partition(":")[2]))
            merged = merged - set(ours) | set(theirs)
    if not merges:
        return ""
    if merged != set(earlier):
        merges.append("pages.resize=union")
    return f" To go on with the maps that it has learnt, set: {' '.join(merges)}"


def padding_advice(sideways: int, vertical: int) -> str:
    if not (sideways or vertical):
        return ""
    remedy = f"Add --input-pad {sideways} to its segment command."
    if sideways != vertical:
        remedy = (
            "Its --input-pad takes one number, so in its Python API set "
            f"input_padding=({sideways}, {vertical})."
        )
    return f"The model was trained on padded pages, which kraken 7 does not read from it. {remedy}"
