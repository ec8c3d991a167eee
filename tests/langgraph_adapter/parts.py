NS = "users", "1"


def keys_of(items):
    return [item.key for item in items]
