from mmfruit.utils.table import format_table


def test_format_table_keeps_numeric_names_as_text_and_aligns_wide_characters():
    table = format_table([["007", "1e3"], ["成熟", "70.0"], ["1.50", ""]])
    assert table.splitlines() == ["007    1e3", "成熟  70.0", "1.50"]
