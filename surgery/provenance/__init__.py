"""Making a child with its record, and proving or repeating it from that record."""

from surgery.provenance.documents import RECIPE_VERSION as RECIPE_VERSION
from surgery.provenance.surgery_json import *  # noqa: F403
