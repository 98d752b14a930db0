"""Which requests may share the prefix cache. A quick first token tells a caller that another sent the same prompt."""

from ..manifest import Access, Manifest

TENANT_FIELDS = ("user", "prompt_cache_key", "cache_salt")


def least_trusting_access(manifest: Manifest) -> Access:
    """Of the endpoint and its stages, since a bundle does not know which of them it runs on."""
    accesses = {manifest.deploy.access, *(manifest.staged(name).deploy.access for name in manifest.stages)}
    if "authenticated" in accesses:  # Before `public`: of the two, it allows less sharing.
        return "authenticated"
    if "public" in accesses:
        return "public"
    return "private"


def cache_scope(access: Access, credential: str, tenant: str | None) -> str | None:
    """`tenant` stands for the request's `user`, `prompt_cache_key` and `cache_salt`. None shares nothing."""
    if access != "private" and not tenant:
        return None
    if access == "authenticated" and not credential:  # Callers have different tokens, which the server did not pass on.
        return None
    return f"{credential}/{tenant or ''}"
