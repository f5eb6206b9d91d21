//! Identities as text.

use crate::BusId;

/// A PCI address as sysfs spells it: `0000:3b:00.0`.
pub fn bus_id_text((domain, bus, device, function): BusId) -> String {
    format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
}

/// A UUID in its five groups, without NVIDIA's `GPU-` or `MIG-` before it.
pub fn uuid_text(uuid: &[u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(*uuid));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
