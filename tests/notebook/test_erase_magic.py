def test_the_condition_is_one_word_in_quotes(shell, lab):
    shell.run("%%td_sql output_tables='people', run=True\nFROM (VALUES ('a b'), ('c')) AS t(name)")
    assert "add --confirm" in shell.fail("""%td_erase people "name = 'a b'" """)
    assert shell.run("""%td_erase people "name = 'a b'" --confirm""").value.rows == {"people": 1}
    assert lab.sql("FROM people").item() == "c"
