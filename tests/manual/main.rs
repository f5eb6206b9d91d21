//! Holds the manual to the product: its snippets are code that CI compiles, its commands parse, and its links lead somewhere.

mod page;
#[allow(unused, reason = "they are compiled and not run, and leave their results to the reader")]
mod snippets;

use std::process::Command;

use gpulane_testkit::program;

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

/// What is wrong with a line of shell: a script that does not exist, or flags that `gpulane` does not take.
fn fault_in_command(line: &str) -> Option<String> {
    let words = shell_words::split(line).unwrap();
    if let Some(script) = words.iter().find(|word| word.starts_with("scripts/") && !ROOT.join(word).exists())
    {
        return Some(format!("there is no {script}"));
    }
    let is_gpulane = |word: &String| word.rsplit('/').next() == Some("gpulane") && !word.contains('=');
    let flags = words
        .split(is_gpulane)
        .nth(1)
        .filter(|_| !["cargo", "ssh", "cc", "mpifort"].contains(&&*words[0]))?;
    let flags = flags.iter().take_while(|word| !["--", ">", "|"].contains(&word.as_str()));
    // The flags before it are parsed, and nothing runs.
    let output = Command::new(program("gpulane")).args(flags).arg("--help").output().unwrap();
    (!output.status.success()).then(|| format!("{line}\n{}", String::from_utf8_lossy(&output.stderr)))
}

#[test]
fn each_command_parses() {
    assert_none(|page| {
        let mut faults = Vec::new();
        for (_, script) in page.blocks.iter().filter(|(language, _)| language == "sh") {
            let is_shell = Command::new("bash").args(["-n", "-c", script]).status().unwrap().success();
            faults.extend((!is_shell).then(|| format!("bash cannot read:\n{script}")));
            faults.extend(script.lines().filter_map(fault_in_command));
        }
        faults
    });
    assert!(
        ["gpulane perf -t none", "gpulane topo --bets 2", "scripts/none"]
            .map(fault_in_command)
            .iter()
            .all(Option::is_some)
    );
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
