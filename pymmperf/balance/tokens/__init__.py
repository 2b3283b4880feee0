"""Token balancing: any rank can run any token of a decoder, since only attention mixes them."""
