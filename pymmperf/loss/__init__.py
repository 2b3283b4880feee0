"""The language-model losses: normalisations, label resharding and the vocabulary-sharded head."""
