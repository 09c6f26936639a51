//! This module follows the relative links of the manual and of the pages beside it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize().unwrap()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().unwrap().map(|entry| entry.unwrap().path())
}

fn is_page(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}

fn pages_under(folder: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for path in entries(folder) {
        if path.is_dir() {
            pages.extend(pages_under(&path));
        } else if is_page(&path) {
            pages.push(path);
        }
    }
    pages
}

/// This function returns a page without its code blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// This function returns the anchors that GitHub makes of a page's headings.
fn anchors(page: &Path) -> BTreeSet<String> {
    let mut anchors = BTreeSet::new();
    for heading in prose(page).lines().filter(|line| line.starts_with('#')) {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        let name = title.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "");
        let (mut anchor, mut repeats) = (name.clone(), 0);
        while !anchors.insert(anchor) {
            repeats += 1;
            anchor = format!("{name}-{repeats}");
        }
    }
    anchors
}

/// This function returns the file and the anchor of each relative link. The anchor may be empty.
fn links(page: &Path) -> Vec<(PathBuf, String)> {
    let mut links = Vec::new();
    for rest in prose(page).split("](").skip(1) {
        let target = rest.split(')').next().unwrap();
        if target.contains("://") {
            continue;
        }
        let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
        let file = if file.is_empty() {
            page.to_owned()
        } else {
            page.with_file_name(file)
        };
        links.push((file, anchor.to_owned()));
    }
    links
}

#[test]
fn every_relative_link_leads_to_a_file_and_a_heading() {
    let mut pages = pages_under(&repository().join("docs"));
    pages.extend(entries(&repository()).filter(|path| is_page(path)));
    let (mut count, mut broken) = (0, Vec::new());
    for page in pages {
        for (file, anchor) in links(&page) {
            count += 1;
            if !file.exists() || !(anchor.is_empty() || anchors(&file).contains(&anchor)) {
                broken.push(format!("{} links to {}#{anchor}", page.display(), file.display()));
            }
        }
    }
    assert!(count > 100);
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}

#[test]
fn the_index_lists_every_page() {
    let index = repository().join("docs/README.md");
    let listed: BTreeSet<_> = links(&index).into_iter().map(|(file, _)| file).collect();
    let mut missing = pages_under(&repository().join("docs"));
    missing.retain(|page| *page != index && !listed.contains(page));
    assert_eq!(missing, Vec::<PathBuf>::new());
}
