//! The ways in which CUDA's callers name a GPU.

/// Reads `domain:bus:device.function`. As in CUDA and NVML, the domain or the function may be left out, but not both.
pub fn parse_bus_id(text: &str) -> Option<(u32, u8, u8, u8)> {
    let (rest, function) = text.split_once('.').unwrap_or((text, "0"));
    let (rest, device) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').or(text.contains('.').then_some(("0", rest)))?;
    let byte = |text| u8::from_str_radix(text, 16).ok();
    Some((u32::from_str_radix(domain, 16).ok()?, byte(bus)?, byte(device)?, byte(function)?))
}

/// One entry of `CUDA_VISIBLE_DEVICES`.
pub enum Visible<'a> {
    /// A position among all GPUs.
    Number(usize),
    /// `GPU-` or `MIG-`, and the first lowercase hex digits.
    Uuid(&'a str, String),
}

impl<'a> Visible<'a> {
    /// The list ends at an entry that is neither.
    pub fn parse(entry: &'a str) -> Option<Self> {
        let entry = entry.trim();
        if let Some((kind @ ("GPU-" | "MIG-"), start)) = entry.split_at_checked(4) {
            return Some(Self::Uuid(kind, start.replace('-', "").to_lowercase()));
        }
        // The driver reads a number's leading digits: `3rd` is 3.
        let digits = entry.strip_prefix('+').unwrap_or(entry).split(|c: char| !c.is_ascii_digit()).next()?;
        digits.parse().ok().map(Self::Number)
    }
}
