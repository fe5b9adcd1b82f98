"""Keeps settings apart in lm-eval's `--use_cache` database, whose keys hold only the request."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from sqlitedict import SqliteDict


def use_own_table(database: SqliteDict, identity: Mapping[str, Any]) -> None:
    """Points the open database at a table of this identity's own. Other settings, and `hf`, never see its rows."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()
    table = f"kv_lm_eval_{digest[:32]}"
    SqliteDict(database.filename, tablename=table, autocommit=True).close()
    database.tablename = table
