def test_it_shows_what_it_would_do_until_it_is_confirmed(tdlab, pipeline):
    tdlab("trigger", "load")
    words = ("erase", "orders", "id = 2", "big", "amount=200")
    assert tdlab(*words, "--dry-run", "--confirm").out.startswith("Would erase rows of orders in 1")
    refusal = tdlab(*words, code=1).err
    assert "Would erase rows of big" in refusal and "add --confirm" in refusal
    assert "in quotes" in tdlab(*words[:-1], "--confirm", code=2).err
    assert "200" in tdlab("sql", "FROM big").out
    assert tdlab(*words, "--confirm").out.startswith("Erased rows of orders in 1")
    assert "200" not in tdlab("sql", "FROM big UNION ALL FROM orders").out
