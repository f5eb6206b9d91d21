//! Holds the manual to the product: its snippets are code that CI compiles, its commands work, and its links lead somewhere.

mod commands;
mod page;
#[allow(unused, reason = "they are compiled and not run, and leave their results to the reader")]
mod snippets;

use crate::page::{Page, ROOT, files_in, pages};

/// Without white space, so that a formatter may lay the source out in its own way.
fn squeezed(text: &str) -> String {
    text.split_whitespace().collect()
}

/// Whether the snippet's paragraphs stand in `source`, in their order.
fn is_excerpt(snippet: &str, source: &str) -> bool {
    let rest = snippet.split("\n\n").try_fold(source, |rest, part| Some(rest.split_once(&squeezed(part))?.1));
    rest.is_some()
}

#[track_caller]
fn assert_none(faults: impl Fn(&Page) -> Vec<String>) {
    let in_page =
        |page: Page| faults(&page).into_iter().map(move |fault| format!("{}: {fault}", page.path.display()));
    let all = Vec::from_iter(pages().into_iter().flat_map(in_page));
    assert!(all.is_empty(), "{}", all.join("\n"));
}

#[test]
fn each_snippet_is_an_excerpt_of_code_that_is_compiled_or_run() {
    let files = ["examples", "tests/manual"].into_iter().flat_map(|folder| files_in(&ROOT.join(folder)));
    let sources =
        Vec::from_iter(files.filter_map(|file| Some(squeezed(&std::fs::read_to_string(file).ok()?))));
    assert_none(|page| {
        let code =
            page.blocks.iter().filter(|(language, _)| !["sh", "text", "mermaid"].contains(&&**language));
        let strays = code.filter(|(_, snippet)| !sources.iter().any(|source| is_excerpt(snippet, source)));
        strays
            .map(|(_, snippet)| format!("this is in neither examples nor tests/manual:\n{snippet}"))
            .collect()
    });
    assert!(!is_excerpt("a b\n\nc", "cab") && is_excerpt("a b\n\nc", "abxc"));
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    assert_none(|page| {
        let is_broken = |link: &&String| {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let path = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            !(path.exists()
                && (anchor.is_empty() || Page::read(path).anchors.iter().any(|known| known == anchor)))
        };
        page.links.iter().filter(|link| !link.contains("://")).filter(is_broken).cloned().collect()
    });
}

#[test]
fn the_readme_lists_every_page() {
    let readme = Page::read(ROOT.join("README.md"));
    assert_none(|page| {
        let is_listed =
            page.path == readme.path || readme.links.iter().any(|link| ROOT.join(link) == page.path);
        Vec::from_iter((!is_listed).then(|| "the README does not link to it".into()))
    });
}
