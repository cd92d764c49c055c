"""The three CRCs of protection information. Device code names one by its width in bits."""

CRC16, CRC32C, CRC64 = 16, 32, 64

# Without the leading term, and reflected: the lowest bit is the highest power. CRC16 takes each byte's highest bit
# first and starts from zero. The others take the lowest first, and invert the register before and after.
POLYNOMIALS = {CRC16: 0xEDD1, CRC32C: 0x82F63B78, CRC64: 0x9A6C9329AC4BC9B5}
