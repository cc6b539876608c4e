def version_for(core_version: str) -> str:
    """A version that meets pins on the release whose API this is, and shows that it is another build."""
    return f"0.50.2+bnbcore.{core_version}"
