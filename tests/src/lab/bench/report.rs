//! The benchmark's output: Markdown tables of medians, and each target beside what was measured.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;

pub struct Report {
    directory: PathBuf,
    tables: String,
    targets: String,
}

pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Report {
    pub fn new(directory: PathBuf) -> Result<Self> {
        std::fs::create_dir_all(&directory)?;
        let cpus = std::fs::read_to_string("/proc/cpuinfo")?;
        let model =
            cpus.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1)).unwrap_or("unknown");
        let cores = std::thread::available_parallelism()?;
        let build = if cfg!(debug_assertions) { "a DEBUG build" } else { "a release build" };
        Ok(Self { directory, tables: format!("{cores} cores of {model}, {build}.\n"), targets: String::new() })
    }

    pub fn table(&mut self, title: &str, columns: &[&str], rows: impl IntoIterator<Item = (String, Vec<f64>)>) {
        let (header, rule) = (columns.join(" | "), "---:|".repeat(columns.len()));
        write!(self.tables, "\n### {title}\n\n| | {header} |\n|---|{rule}\n").unwrap();
        for (name, values) in rows {
            let cells: Vec<_> = values.into_iter().map(figure).collect();
            writeln!(self.tables, "| {name} | {} |", cells.join(" | ")).unwrap();
        }
    }

    /// Left out if a part of it was not measured.
    pub fn target(&mut self, what: &str, measured: f64, bound: Bound) {
        let (target, met) = match bound {
            Bound::AtLeast(least) => (format!("at least {}", figure(least)), measured >= least),
            Bound::AtMost(most) => (format!("at most {}", figure(most)), measured <= most),
        };
        if measured.is_finite() {
            let verdict = if met { "met" } else { "missed" };
            writeln!(self.targets, "| {what} | {target} | {} | {verdict} |", figure(measured)).unwrap();
        }
    }

    pub fn failure(&mut self, what: &str, error: &anyhow::Error) {
        eprintln!("error: {what}: {error:#}");
        writeln!(self.tables, "\n**{what} failed**: {}", format!("{error:#}").lines().next().unwrap_or("")).unwrap();
    }

    /// Writes what there is so far to `results.md`, and gives it.
    pub fn save(&self) -> Result<String> {
        let text =
            format!("{}\n### Targets\n\n| | Target | Measured | |\n|---|---|---:|---|\n{}", self.tables, self.targets);
        self.attach("results.md", &text)?;
        Ok(text)
    }

    pub fn attach(&self, name: &str, text: &str) -> Result<()> {
        Ok(std::fs::write(self.directory.join(name), text)?)
    }
}

/// Not a number if there are none.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    match values.len() {
        0 => f64::NAN,
        count => f64::midpoint(values[(count - 1) / 2], values[count / 2]),
    }
}

/// About three significant digits, with thousands separated.
pub fn figure(value: f64) -> String {
    match value.abs() {
        size if size.is_nan() => String::new(),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        ..999.5 => format!("{value:.0}"),
        _ => {
            let step = if value.abs() < 10_000.0 { 10.0 } else { 100.0 };
            let rounded = ((value / step).round() * step) as i64;
            format!("{},{:03}", rounded / 1000, rounded.abs() % 1000)
        }
    }
}

/// Horizontal bars, Opgate's in colour, on a white ground so that it reads on any page.
pub fn chart(title: &str, bars: &[(String, f64)]) -> String {
    let (height, longest) = (56 + 34 * bars.len(), bars.iter().map(|bar| bar.1).fold(1.0, f64::max));
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" width="720" role="img" font-family="sans-serif" font-size="14" fill="#1f2933">
<title>{title}</title>
<rect width="720" height="{height}" rx="6" fill="#fff"/>
<text x="16" y="28" font-weight="bold">{title}</text>
"##
    );
    for (row, (name, value)) in bars.iter().enumerate() {
        let (top, width) = (46 + 34 * row, (value / longest * 440.0).round());
        let (line, end, colour) =
            (top + 17, 198.0 + width, if name.starts_with("Opgate") { "#0b7a5b" } else { "#9aa5b1" });
        writeln!(svg, r#"<text x="180" y="{line}" text-anchor="end">{name}</text>"#).unwrap();
        writeln!(svg, r#"<rect x="190" y="{top}" width="{width}" height="24" rx="2" fill="{colour}"/>"#).unwrap();
        writeln!(svg, r#"<text x="{end}" y="{line}">{}</text>"#, figure(*value)).unwrap();
    }
    svg + "</svg>\n"
}
