"""Names the Unicode tables that decide a pipeline's words, so that no store or count mixes two versions of them.

Builds of `tokenizers` differ in which characters they decompose, put in lower case, and take for digits or punctuation.
Their regex classes, white space and scripts are the same from 0.22 to 1.0, so most pipelines get no name.
"""

import platform

import orjson
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.unicode_names import UNRECORDED, describe_difference
from tokenmill.spec import library
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import Other, Step, flatten


def name_tables(spec: Spec) -> str | None:
    """The major version and a digest of the installed tables, as in "1.x 5f0c2a9e"; None if `spec` uses none."""
    tables = [table for step in flatten(spec.normalizer, spec.pre_tokenizer) for table in _list_tables(step)]
    return f"{library.VERSION.partition('.')[0]}.x {xxhash.xxh32_hexdigest(orjson.dumps(tables))}" if tables else None


def _list_tables(step: Step) -> list[object]:
    match step:
        case Other("NFC" | "NFD" | "NFKC" | "NFKD" | "Lowercase"):
            names = [step.name.replace("FC", "FD").replace("KC", "KD")]  # Composing undoes decomposing.
        case Other("BertNormalizer", {"lowercase": lowercase, "strip_accents": strips}):
            names = ["NFD"] * (lowercase if strips is None else strips) + ["Lowercase"] * lowercase
        case Other("Punctuation" | "BertPreTokenizer"):
            return [unicode.punctuation()]
        case Other("Digits"):
            return [unicode.numeric()]
        case _:
            return []
    return [unicode.mapping_digests()[unicode.MAPPINGS.index(name)] for name in names]


def advise_install(recorded: str | None) -> str:
    major = int((recorded or UNRECORDED).partition(".")[0])
    if library.VERSION.startswith(f"{major}."):
        return f"install the version of tokenizers that was used then, in place of {library.VERSION}"
    return f"run: pip install 'tokenizers{f'=={major}.*' if major else '<1'}'"


def require_on_worker(spec: Spec, wanted: str | None) -> None:
    """Raises unless this process has the tables of the one that began the job."""
    if difference := describe_difference(wanted, name_tables(spec)):
        raise TokenmillError(
            f"this job and a worker on {platform.node()} have {difference}; "
            f"replace that worker's tokenizers {library.VERSION} with the version installed here, and restart it"
        )
