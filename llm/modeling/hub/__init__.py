"""Which files of a model are downloaded from a hub, and which never are."""
