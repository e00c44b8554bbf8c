-- Store format 2. docs/storage.md describes it.

-- Snapshots.


-- Deferred calls.


-- Finding runs.


-- Webhooks.
