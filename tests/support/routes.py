from django.urls import URLPattern, get_resolver


def every_route(resolver=None, prefix=""):
    """As `resolve` names them."""
    for entry in (resolver or get_resolver()).url_patterns:
        route = prefix + str(entry.pattern).removeprefix("^")
        if isinstance(entry, URLPattern):
            yield route
        else:
            yield from every_route(entry, route)
