//! Both pages are made of these parts.

pub const NOTICE: &str = "<!-- `./dev reference` generates this page from the code's doc comments. -->";

/// This function links to a heading of the same page, by the anchor that GitHub makes of it.
pub fn link(text: &str, heading: &str) -> String {
    let anchor = heading.to_lowercase().replace(' ', "-");
    let anchor = anchor.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "");
    format!("[{text}](#{anchor})")
}

/// This function lists items as a sentence does.
pub fn list(items: &[String], conjunction: &str) -> String {
    match items {
        [most @ .., last] if !most.is_empty() => format!("{} {conjunction} {last}", most.join(", ")),
        _ => items.concat(),
    }
}

/// A column that is empty in every row is left out, and so is a table without rows.
pub fn table<const N: usize>(header: [&str; N], rows: &[[String; N]]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let is_used = |column: &usize| rows.iter().any(|row| !row[*column].is_empty());
    let columns: Vec<_> = (0..N).filter(is_used).collect();
    let line = |cells: [&str; N]| {
        let cells: Vec<_> = columns.iter().map(|&it| cells[it].replace('|', r"\|")).collect();
        format!("|{}|\n", cells.join("|"))
    };
    let body: String = rows
        .iter()
        .map(|row| line(row.each_ref().map(String::as_str)))
        .collect();
    format!("\n{}{}{body}", line(header), line(["---"; N]))
}
