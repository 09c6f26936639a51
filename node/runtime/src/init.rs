//! `tailrace init` writes a pipeline file from what the source finds on its server, and tries it.

use tailrace_connector::{Finding, FormatEntry, Registry, SinkEntry, SourceDraft, Verdict};
use tailrace_settings::Document;

use crate::check::{Scope, check_source};
use crate::pipeline::{Pipeline, form_of, parse_url, url_usages};

pub struct DraftOptions<'a> {
    pub url: &'a str,
    pub name: Option<&'a str>,
    pub sink: &'a str,
    /// The sink reads this as the place that it writes to.
    pub place: &'a str,
    pub format: Option<&'a str>,
}

pub struct Draft {
    /// The file starts with a comment for each thing that the source's check has found amiss.
    pub text: String,
    /// A source that is not ready for the pipeline gives this explanation.
    pub obstacle: Option<String>,
}

pub async fn draft(registry: &'static Registry, options: DraftOptions<'_>) -> Result<Draft, String> {
    let form = form_of(registry, options.url).ok_or_else(|| format!("give {}", url_usages(registry)))?;
    let url = parse_url(form, options.url)?;
    let sink = find("sink", options.sink, registry.sinks, |sink| sink.name)?;
    let format = options
        .format
        .map(|name| find("format", name, registry.formats, |it| it.name))
        .transpose()?;
    let sink_section = format!("[sink]\n{}\n", (sink.init)(options.place)?);
    let connector = (sink.parse)(&Document(&sink_section))?;
    if format.is_some() && connector.capabilities().default_format.is_none() {
        return Err(format!(
            "a sink of type {:?} takes rows, and so has no format; leave out --format",
            sink.name
        ));
    }

    let source = (form.init)(url, connector.requirements()).await?;
    let name = options.name.map_or_else(|| usual_name(&source, sink), str::to_owned);
    let file = file(name, &source.text, &sink_section, format);
    let findings = try_source(registry, &file, source.secrets).await?;
    let remarks: String = findings.iter().map(remark).collect();
    let is_ready = findings.iter().all(|finding| finding.verdict != Verdict::Fail);
    let obstacle = (!is_ready).then(|| format!("{} is not ready for it:\n{}", source.host, remarks.trim_end()));
    let text = if remarks.is_empty() {
        file
    } else {
        format!("{remarks}\n{file}")
    };
    Ok(Draft { text, obstacle })
}

fn find<T>(what: &str, name: &str, entries: &'static [T], name_of: fn(&T) -> &str) -> Result<&'static T, String> {
    entries.iter().find(|entry| name_of(entry) == name).ok_or_else(|| {
        // The name is not repeated, since a mistyped URL may hold a password.
        let known: Vec<_> = entries.iter().map(name_of).collect();
        format!("--{what} names an unknown type; give one of: {}", known.join(", "))
    })
}

fn usual_name(source: &SourceDraft, sink: &SinkEntry) -> String {
    format!("{}{}", source.name, sink.init_flag.map_or("", |flag| flag.name_suffix))
}

fn file(name: String, source: &str, sink: &str, format: Option<&FormatEntry>) -> String {
    let name = toml::Value::from(name);
    let format = format.map_or_else(String::new, |format| format!("\n[format]\n{}\n", (format.init)()));
    format!(
        r#"# Try it with `tailrace check FILE`. Start it with `tailrace run FILE`, or in a cluster with `tailrace apply FILE`.

# It names the topics and the checkpoints, so a pipeline that is renamed starts afresh.
name = {name}

{source}
# To spare the server:
# [limits]
# rows_per_second = 50000

{sink}{format}"#
    )
}

/// This function returns what is amiss. The file refers to secrets in the environment, which the user may not have set
/// yet.
async fn try_source(registry: &'static Registry, file: &str, secrets: toml::Table) -> Result<Vec<Finding>, String> {
    let mut tried: toml::Table = Document(file).whole()?;
    if let Some(toml::Value::Table(source)) = tried.get_mut("source") {
        source.extend(secrets);
    }
    let pipeline = Pipeline::parse(registry, &Document(&tried.to_string()))?;
    let mut findings = check_source(&pipeline, Scope::Whole).await;
    findings.retain(|finding| finding.verdict != Verdict::Ok);
    Ok(findings)
}

fn remark(finding: &Finding) -> String {
    let label = if finding.verdict == Verdict::Fail {
        "To do first"
    } else {
        "Mind"
    };
    let text = format!(
        "{label}: {}. Fix: {}",
        finding.message,
        finding.fix.as_deref().unwrap_or_default()
    );
    // A name that holds a line break must not end the comment.
    format!("# {}\n", text.replace(char::is_control, " "))
}
