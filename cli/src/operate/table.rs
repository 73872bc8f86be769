//! Text for a terminal.

/// The maximum width of a column. A longer cell shifts the rest of its own row only.
const WIDEST: usize = 100;

/// Rows with their columns aligned.
pub fn table<const N: usize>(head: [&str; N], rows: Vec<[String; N]>) -> String {
    let rows: Vec<_> =
        [head.map(String::from)].into_iter().chain(rows).map(|row| row.map(|cell| plain(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count().min(WIDEST)).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

/// Replaces control characters. A cause can quote a sink's reply, which must not send escape codes to the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// As [`plain`], but it keeps line breaks and tabs.
pub fn plain_lines(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', " ")
}
