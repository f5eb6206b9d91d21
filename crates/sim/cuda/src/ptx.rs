//! Reads the names and parameters of kernels from PTX text.

use crate::error::{Error, Result, ensure};

/// Where a parameter lies in a kernel's packed arguments.
#[derive(Clone, Copy)]
pub struct Parameter {
    pub offset: usize,
    pub size: usize,
}

pub struct Kernel {
    pub name: String,
    pub parameters: Vec<Parameter>,
}

pub fn kernels(image: &[u8]) -> Result<Vec<Kernel>> {
    let text = str::from_utf8(image).map_err(|_| Error::INVALID_IMAGE)?;
    let code: Vec<&str> =
        text.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code)).collect();
    let code = code.join("\n");
    ensure(code.contains(".version"), Error::INVALID_IMAGE)?;
    let whole = code.contains(".target") && code.matches('{').count() == code.matches('}').count();
    ensure(whole, Error::INVALID_PTX)?;
    code.split(".entry").skip(1).map(|text| kernel(text).ok_or(Error::INVALID_PTX)).collect()
}

/// Reads `name(.param ..., .param ...) {`.
fn kernel(text: &str) -> Option<Kernel> {
    let (head, _) = text.split_once('{')?;
    let (name, list) = match head.split_once('(') {
        Some((name, rest)) => (name, rest.split_once(')')?.0),
        None => (head, ""),
    };
    let (mut parameters, mut end) = (Vec::new(), 0usize);
    for declaration in list.split(',').filter(|declaration| !declaration.trim().is_empty()) {
        let (size, alignment) = layout(declaration)?;
        let offset = end.checked_next_multiple_of(alignment)?;
        end = offset.checked_add(size)?;
        parameters.push(Parameter { offset, size });
    }
    Some(Kernel { name: name.split_whitespace().next()?.to_owned(), parameters })
}

/// The size and alignment of `.param .u64 name` or `.param .align 8 .b8 name[24]`.
fn layout(declaration: &str) -> Option<(usize, usize)> {
    let words: Vec<&str> = declaration.split_whitespace().collect();
    let bits =
        |word: &&str| word.strip_prefix('.')?.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok();
    let type_at = words.iter().position(|word| bits(word).is_some())?;
    let element = bits(&words[type_at])? / 8;
    // An `.align` after the type describes what a pointer points to.
    let alignment = match words[..type_at] {
        [.., ".align", alignment] => alignment.parse().ok()?,
        _ => element,
    };
    let count = match declaration.split_once('[') {
        Some((_, rest)) => rest.split_once(']')?.0.trim().parse().ok()?,
        None => 1,
    };
    Some((element.checked_mul(count)?, alignment))
}
