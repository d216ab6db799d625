"""The HTTP port: accepting connections, routes and request bodies."""
