"""A push travels one way: folder -> bundle -> checks -> plan -> one commit -> verification."""
