/* 3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), on one thread. Channels come last, in multiples of 16. */
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
enum { LANES = 16 };
#else
enum { LANES = 8 };
#endif
enum { VECTORS = 16 / LANES /* in a row of a product */, ROWS = 12 / VECTORS /* whose sums fit in registers */ };
enum { FEWER_ROWS = 2 * ROWS / 3 /* blocks of the two heights fill any multiple of 16 */ };
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
#define AT(pointer) (*(vec *)(pointer))
#define EACH(index, count) _Pragma("GCC unroll 12") for (int index = 0; index < count; index++)
#define INLINE static inline __attribute__((always_inline))
enum { FORWARD_TILES = 12, GRADIENT_TILES = 32, SKEW = 16 /* keeps the 36 planes out of one cache set */ };

typedef struct { long batch, height, width; } Shape;
typedef struct { long image, top, left; } Tile;

INLINE long tile_count(Shape s) { return s.batch * ((s.height + 3) / 4) * ((s.width + 3) / 4); }

INLINE Tile tile_at(Shape s, long index) {
    long across = (s.width + 3) / 4, down = (s.height + 3) / 4;
    return (Tile){index / (across * down), index / across % down * 4, index % across * 4};
}

/* Where a pixel's channels start, or -1 outside the image. */
INLINE long pixel(Shape s, Tile t, long row, long column, long channels) {
    row += t.top, column += t.left;
    if (row < 0 || column < 0 || row >= s.height || column >= s.width) return -1;
    return ((t.image * s.height + row) * s.width + column) * channels;
}

/* The part of an array that the next tiles need. It is fetched bit by bit while the products keep the CPU busy. */
typedef struct { const float *next, *end; } Fetch;

INLINE void fetch_up_to(Fetch *f, const float *array, Shape s, long tiles, long channels) {
    Tile t = tile_at(s, (tiles < tile_count(s) ? tiles : tile_count(s)) - 1);
    long rows = t.top + 5 < s.height ? t.top + 5 : s.height;
    f->next = f->end, f->end = array + (t.image * s.height + rows) * s.width * channels;
}

INLINE void fetch(Fetch *f, int lines) {
    for (; lines && f->next < f->end; lines--, f->next += 16) __builtin_prefetch(f->next, 0, 2);
}

/* The transforms along one axis, and the transposes that the filters' gradient needs. */
INLINE void input_1d(const vec *d, vec *r) {
    vec a = d[4] - 4 * d[2], b = d[3] - 4 * d[1], c = d[4] - d[2], e = d[3] - d[1];
    r[0] = 4 * d[0] - 5 * d[2] + d[4], r[1] = a + b, r[2] = a - b;
    r[3] = c + 2 * e, r[4] = c - 2 * e, r[5] = 4 * d[1] - 5 * d[3] + d[5];
}
INLINE void output_1d(const vec *m, vec *r) {
    vec a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], e = m[3] - m[4];
    r[0] = m[0] + a + c, r[1] = b + 2 * e, r[2] = a + 4 * c, r[3] = b + 8 * e + m[5];
}
INLINE void output_transposed_1d(const vec *y, vec *r) {
    vec a = y[0] + y[2], b = y[1] + y[3], c = y[0] + 4 * y[2], e = 2 * y[1] + 8 * y[3];
    r[0] = y[0], r[1] = a + b, r[2] = a - b, r[3] = c + e, r[4] = c - e, r[5] = y[3];
}
INLINE void filter_1d(const vec *g, vec *r) {
    vec a = (g[0] + g[2]) * (-1.f / 6), b = g[1] * (1.f / 6), c = g[0] * (1.f / 24) + g[2] * (1.f / 6);
    r[0] = g[0] * .25f, r[1] = a - b, r[2] = a + b, r[3] = c + b * .5f, r[4] = c - b * .5f, r[5] = g[2];
}
INLINE void filter_transposed_1d(const vec *u, vec *r) {
    vec a = (u[1] + u[2]) * (1.f / 6), c = u[3] + u[4];
    r[0] = u[0] * .25f - a + c * (1.f / 24);
    r[1] = (u[2] - u[1]) * (1.f / 6) + (u[3] - u[4]) * (1.f / 12);
    r[2] = c * (1.f / 6) - a + u[5];
}

/* Applies a transform along both axes. READ and WRITE are expressions in the row i and the column j. */
#define TRANSFORM(one_axis, from, to, READ, WRITE)                                   \
    do {                                                                             \
        vec half[to][from], line[from], mixed[to];                                       \
        _Pragma("GCC unroll 6") for (int j = 0; j < from; j++) {                     \
            _Pragma("GCC unroll 6") for (int i = 0; i < from; i++) line[i] = READ;     \
            one_axis(line, mixed);                                                       \
            _Pragma("GCC unroll 6") for (int i = 0; i < to; i++) half[i][j] = mixed[i]; \
        }                                                                            \
        _Pragma("GCC unroll 6") for (int i = 0; i < to; i++) {                       \
            one_axis(half[i], mixed);                                                  \
            _Pragma("GCC unroll 6") for (int j = 0; j < to; j++) WRITE = mixed[j];     \
        }                                                                            \
    } while (0)

static const float zeros[4096];

static void input_tile(const float *x, Shape s, long index, long channels, float *to, long plane) {
    const float *from[6][6];
    Tile t = tile_at(s, index);
    for (int i = 0; i < 6; i++)
        for (int j = 0; j < 6; j++) {
            long at = pixel(s, t, i - 1, j - 1, channels);
            from[i][j] = at < 0 ? zeros : x + at;
        }
    for (long c = 0; c < channels; c += LANES) TRANSFORM(input_1d, 6, 6, AT(from[i][j] + c), AT(to + (6 * i + j) * plane + c));
}

/* Rows of a product, 16 columns wide, summed over `depth`. */
INLINE void multiply(int rows, int add, long depth, const float *a, long a_row, long a_step, const float *b,
                     long b_step, float *c) {
    vec sums[ROWS][VECTORS];
    EACH(r, rows) EACH(v, VECTORS) sums[r][v] = add ? AT(c + 16 * r + LANES * v) : (vec){};
    _Pragma("GCC unroll 4") for (long d = 0; d < depth; d++, a += a_step, b += b_step)
        EACH(r, rows) EACH(v, VECTORS) sums[r][v] += a[r * a_row] * AT(b + LANES * v);
    EACH(r, rows) EACH(v, VECTORS) AT(c + 16 * r + LANES * v) = sums[r][v];
}

/* (3, 3, in, out) to (out / 16, 36, in + 1, 16). */
void transform_filters(const float *weight, long in, long out, float *filters) {
    long plane = 16 * (in + 1);
    for (long k = 0; k < out; k += 16)
        for (long c = 0; c < in; c++)
            for (int h = 0; h < 16; h += LANES)
                TRANSFORM(filter_1d, 3, 6, AT(weight + ((3 * i + j) * in + c) * out + k + h),
                          AT(filters + (k / 16 * 36 + 6 * i + j) * plane + 16 * c + h));
}

void convolve(const float *x, long batch, long height, long width, long in, long out, const float *filters, float *y) {
    Shape s = {batch, height, width};
    long plane = FORWARD_TILES * in + SKEW, sums_plane = FORWARD_TILES * 16 + SKEW, total = tile_count(s);
    float *tiles = aligned_alloc(64, 4 * 36 * (plane + sums_plane)), *sums = tiles + 36 * plane, unused[4096];
    memset(tiles, 0, 4 * 36 * plane);
    Fetch next_x = {x, x}, next_y = {y, y};
    for (long first = 0; first < total; first += FORWARD_TILES) {
        long count = total - first < FORWARD_TILES ? total - first : FORWARD_TILES;
        float *to[FORWARD_TILES][4][4];
        for (long n = 0; n < count; n++) {
            input_tile(x, s, first + n, in, tiles + n * in, plane);
            Tile t = tile_at(s, first + n);
            for (int p = 0; p < 16; p++) {
                long at = pixel(s, t, p / 4, p % 4, out);
                to[n][p / 4][p % 4] = at < 0 ? unused : y + at;
            }
        }
        fetch_up_to(&next_x, x, s, first + 2 * FORWARD_TILES, in);
        fetch_up_to(&next_y, y, s, first + 2 * FORWARD_TILES, out);
        for (long k = 0; k < out; k += 16) {
            for (int p = 0; p < 36; p++)
                for (long n = 0; n < count; n += ROWS) {
                    fetch(&next_x, ROWS / 2), fetch(&next_y, ROWS / 2);
                    multiply(ROWS, 0, in, tiles + p * plane + n * in, in, 1, filters + (k / 16 * 36 + p) * 16 * (in + 1), 16,
                             sums + p * sums_plane + 16 * n);
                }
            for (long n = 0; n < count; n++)
                for (int h = 0; h < 16; h += LANES)
                    TRANSFORM(output_1d, 6, 4, AT(sums + (6 * i + j) * sums_plane + 16 * n + h), AT(to[n][i][j] + k + h));
        }
    }
    free(tiles);
}

/* The result is (3, 3, in, out). */
void filter_gradient(const float *x, const float *of_y, long batch, long height, long width, long in, long out,
                     float *of_weight) {
    Shape s = {batch, height, width};
    long row = in + LANES, plane = GRADIENT_TILES * row + SKEW, y_plane = GRADIENT_TILES * out + SKEW;
    long sums_plane = in * out + SKEW, total = tile_count(s);
    float *tiles = aligned_alloc(64, 4 * 36 * (plane + y_plane + sums_plane));
    float *y_tiles = tiles + 36 * plane, *sums = y_tiles + 36 * y_plane;
    memset(sums, 0, 4 * 36 * sums_plane);
    Fetch next_x = {x, x}, next_y = {of_y, of_y};
    for (long first = 0; first < total; first += GRADIENT_TILES) {
        long count = total - first < GRADIENT_TILES ? total - first : GRADIENT_TILES;
        for (long n = 0; n < count; n++) {
            input_tile(x, s, first + n, in, tiles + n * row, plane);
            const float *from[4][4];
            Tile t = tile_at(s, first + n);
            for (int p = 0; p < 16; p++) {
                long at = pixel(s, t, p / 4, p % 4, out);
                from[p / 4][p % 4] = at < 0 ? zeros : of_y + at;
            }
            for (long k = 0; k < out; k += LANES)
                TRANSFORM(output_transposed_1d, 4, 6, AT(from[i][j] + k),
                          AT(y_tiles + (6 * i + j) * y_plane + (k / 16 * GRADIENT_TILES + n) * 16 + k % 16));
        }
        fetch_up_to(&next_x, x, s, first + 2 * GRADIENT_TILES, in);
        fetch_up_to(&next_y, of_y, s, first + 2 * GRADIENT_TILES, out);
        for (int p = 0; p < 36; p++)
            for (long k = 0; k < out; k += 16) {
                const float *a = tiles + p * plane, *b = y_tiles + p * y_plane + k * GRADIENT_TILES;
                float *to = sums + p * sums_plane + k * in;
                long c = 0;
                for (; (in - c) % FEWER_ROWS || in - c > 2 * FEWER_ROWS; c += ROWS) {
                    fetch(&next_x, FEWER_ROWS), fetch(&next_y, FEWER_ROWS);
                    multiply(ROWS, 1, count, a + c, 1, row, b, 16, to + 16 * c);
                }
                for (; c < in; c += FEWER_ROWS) multiply(FEWER_ROWS, 1, count, a + c, 1, row, b, 16, to + 16 * c);
            }
    }
    for (long k = 0; k < out; k += 16)
        for (long c = 0; c < in; c++)
            for (int h = 0; h < 16; h += LANES)
                TRANSFORM(filter_transposed_1d, 6, 3, AT(sums + (6 * i + j) * sums_plane + k * in + 16 * c + h),
                          AT(of_weight + ((3 * i + j) * in + c) * out + k + h));
    free(tiles);
}
