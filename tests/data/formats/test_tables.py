import codecs

import pytest
from drawn_files import by_name, corners, lay_out, marks, said, write

from convolva.data.formats import read_dataset
from convolva.errors import InputError


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Read a table beside `images/a.jpg` to `images/d.jpg`, both by its own name and by its folder's."""
    root = lay_out(tmp_path_factory.mktemp("tables"), *(f"images/{name}.jpg" for name in "abcd"))

    def read(content):
        alone = read_dataset(write(root / "labels.csv", content))
        assert [(s.labels, s.instances) for s in read_dataset(root).samples] == [
            (s.labels, s.instances) for s in alone.samples
        ]
        return alone

    return read


def labels(dataset):
    return [sample.labels for sample in dataset.samples]


@pytest.mark.parametrize(
    "content",
    [
        "file,label\na.jpg,big café\nb.jpg,007\n",
        codecs.BOM_UTF8 + "File Name;Class\r\na.jpg;big café\r\nb.jpg;007\r\n;\r\n".encode(),
        "sep=;\nfile;label\na.jpg;big café\nb.jpg;007",
        "Survey, spring\n\nlabel\timage\n big café \timages\\a.jpg\n007\tC:\\Users\\me\\images\\B.JPG\nTotal\t2",
        "a.jpg,big café\nb.jpg,007",
        ",id,breed,vet\n0,a,big café,x\n1,b,007,y",
        'Bild,Art\n"/home/me/a.png","big cafe\u0301"\nBild,Art\nb.jpg,007',
        "file,label\na.jpg,big café\na.jpg,big café\nb.jpg,007\nc.jpg,\nd.jpg,NA\ngone.jpg,007",
    ],
)
def test_class_tables_as_they_are_saved(read, content):
    assert labels(read(content)) == [("big café",), ("007",)]


@pytest.mark.parametrize(
    "content",
    [
        "file,label\na.jpg,red;dress\nb.jpg,red\nc.jpg,",
        "file,label\na.jpg,red|dress\nb.jpg,red\nc.jpg,",
        'file,label\na.jpg,"red, dress"\nb.jpg,red\nc.jpg,',
        "image_name,tags\na,red dress\nb,red\nc,",
        "file,label\na.jpg,\"['red', 'dress']\"\nb.jpg,['red']\nc.jpg,[]",
        "filename, red, dress,patient\na.jpg,1,1,p\nb.jpg,1.0,0,p\nc.jpg,0,0,q",
    ],
)
def test_several_labels(read, content):
    dataset = read(content)
    assert dataset.multi_label and labels(dataset) == [("dress", "red"), ("red",), ()]
    assert "none of the labels: 1 image" in said(dataset, "format")


def test_names_with_spaces_and_commas_stay_whole(read):
    names = ["golden retriever", "labrador retriever", "tench, Tinca tinca", "t shirt"]
    rows = "".join(f'{file}.jpg,"{name}"\n' for file, name in zip("abcd", names, strict=True))
    assert labels(read("file,label\n" + rows)) == [(name,) for name in names]


def test_repeated_rows_are_several_labels_unless_they_are_a_slip(read):
    assert labels(read("file,label\na.jpg,x\na.jpg,y\nb.jpg,x\nb.jpg,z")) == [("x", "y"), ("x", "z")]
    assert labels(read("file,label\na.jpg,x\na.jpg,y\nb.jpg,x")) == [("x",), ("y",), ("x",)]


def test_one_name_typed_in_several_ways_is_one_class(read):
    dataset = read("file,label\na.jpg,Cat\nb.jpg,cat.\nc.jpg,cat\nd.jpg,dog")
    assert dataset.names == ("cat", "dog") and "'Cat'" in said(dataset, "similar-names")
    assert len(read("file,label\na.jpg,AaBb\nb.jpg,aabb\nc.jpg,AABB").names) == 3


def test_missing_and_unlabelled_images_are_named(read):
    dataset = read("file,label\na.jpg,x\nb.jpg,\ngone.jpg,y")
    assert "gone.jpg" in said(dataset, "unreadable") and "1 image" in said(dataset, "unlabelled")


def test_a_column_gives_splits_and_the_others_are_kept_for_grouping(read):
    samples = read("file,label,Split,patient\na.jpg,x,Training,p\nb.jpg,x,valid,q\nc.jpg,x,,r").samples
    assert [(s.split, s.columns["patient"]) for s in samples] == [("train", "p"), ("val", "q"), ("train", "r")]


def test_tables_named_for_splits_find_their_own_images(tmp_path):
    lay_out(tmp_path, "train/1.jpg", "train/2.jpg", "test/1.jpg", "test/3.jpg")
    write(tmp_path / "train.csv", "id,label\n1,a\n2,b\n3,b")
    write(tmp_path / "test_labels.csv", "id,label\n1,b")
    write(tmp_path / "sample_submission.csv", "id,label\n1,a")
    found = [(s.split, s.image.parent.name, s.image.stem) for s in read_dataset(tmp_path).samples]
    assert found == [("test", "test", "1"), ("train", "train", "1"), ("train", "train", "2")]


def test_a_namesake_is_never_taken_for_a_missing_or_ambiguous_image(tmp_path):
    lay_out(tmp_path, "x/1.jpg", "x/2.jpg", "y/1.jpg")
    assert len(read_dataset(write(tmp_path / "t.csv", "file,label\nD:/y/2.jpg,a\nD:/y/1.jpg,a")).samples) == 1
    with pytest.raises(InputError, match=r"1.jpg could be .* or "):
        read_dataset(write(tmp_path / "t.csv", "file,label\n1.jpg,a"))


@pytest.mark.parametrize(
    "content",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,80,60,cat,8.5,6,40,30\nb.jpg,80,60,,,,,",
        "YMAX,X_Max,Class,ymin,xmin,FileName\n30,40,cat,6,8.5,a.jpg\n,,,,,b.jpg",
        "\ufefffilename;class;xmin;ymin;xmax;ymax\r\nimages\\a.jpg;cat;8,5;6;40;30\r\nb.jpg",
        "image,label,x1,y1,x2,y2\na.jpg,cat,8.5,6,40,30\nb.jpg,,0,0,0,0",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncat,8.5,6,31.5,24,a.jpg\n,,,,,b.jpg",
        "file,class,x_center,y_center,width,height\na.jpg,cat,24.25,18,31.5,24\nb.jpg",
        "file,class,xmin,ymin,xmax,ymax\na.jpg,cat,0.10625,0.1,0.5,0.5\nb.jpg",
        "file,width,height,class,xmin,ymin,xmax,ymax\na.jpg,160,120,cat,17,12,80,60\nb.jpg",
        "file;width;height;class;xmin;ymin;xmax;ymax\na.jpg;8.000;6.000;cat;850,0;600;4.000;3.000\nb.jpg",
    ],
)
def test_box_tables_as_they_are_saved(read, content):
    assert [corners(sample) for sample in read(content).samples] == [[("cat", 8.5, 6, 40, 30)], []]


@pytest.mark.parametrize(
    "content",
    [
        "image,ear_l_x,ear_l_y,ear_r_x,ear_r_y\na.jpg,1.5,2,3,4\nb.jpg,,,5,6\nc.jpg,,,,",
        "ear_l_Y;ear_l_X;ear_r.x;ear_r.y;File\n2;1,5;3;4;a.jpg\nNaN;NaN;5;6;b.jpg",
        "file,x_ear_l,y_ear_l,x_ear_r,y_ear_r\na.jpg,1.5,2,3,4\nb.jpg,-1,-1,5,6",
        "file,ear_l_x,ear_l_y,ear_l_v,ear_r_x,ear_r_y\na.jpg,1.5,2,2,3,4\nb.jpg,0,0,0,5,6",
        "scorer,me,me,me,me\nbodyparts,ear_l,ear_l,ear_r,ear_r\ncoords,x,y,x,y\n"
        "labeled-data\\v\\a.jpg,1.5,2,3,4\nlabeled-data\\v\\b.jpg,,,5,6",
        "scorer;;;me;me;me;me\nindividuals;;;m;m;m;m\nbodyparts;;;ear_l;ear_l;ear_r;ear_r\ncoords;;;x;y;x;y\n"
        "labeled-data;images;a.jpg;1,5;2;3;4\nlabeled-data;images;b.jpg;;;5;6",
    ],
)
def test_point_tables_as_they_are_saved(read, content):
    dataset = read(content)
    assert (dataset.kind, dataset.names, dataset.mirror) == ("points", ("ear_l", "ear_r"), (1, 0))
    assert [marks(sample) for sample in dataset.samples] == [{"ear_l": (1.5, 2), "ear_r": (3, 4)}, {"ear_r": (5, 6)}]


def test_numbered_points_are_not_a_box(read):
    assert marks(read("file,x1,y1,x2,y2,x3,y3\na.jpg,1,2,3,4,5,6").samples[0]) == {
        "1": (1, 2),
        "2": (3, 4),
        "3": (5, 6),
    }


def test_a_deeplabcut_project_joins_its_videos_and_ignores_guesses(tmp_path):
    table = "scorer,me,me\nbodyparts,nose,nose\ncoords,x,y\nlabeled-data/{}/img0.png,{},2"
    for x, video in enumerate(["test", "train"]):
        lay_out(tmp_path, f"labeled-data/{video}_day/img0.png")
        write(tmp_path / f"labeled-data/{video}_day/CollectedData_me.csv", table.format(f"{video}_day", x))
    write(tmp_path / "labeled-data/test_day/machinelabels-iter0.csv", table.format("test_day", 9))
    found = [(s.columns["video"], s.split, s.subject.points[0].x) for s in read_dataset(tmp_path).samples]
    assert found == [("test_day", None, 0), ("train_day", None, 1)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("file,label\na.jpg,café".encode("cp1252"), "line 2: this is not UTF-8"),
        ("file,label\na.jpg,x".encode("utf-16"), "CSV UTF-8"),
        ('file,label\na.jpg,"x\nb.jpg,y\nc.jpg,z\n', "line 2: a quote here is not closed"),
        ("file,label\na.jpg,red,dress\nb.jpg,x", "line 2: this row has more cells"),
        ("file,colour,size\na.jpg,red,big", "which column has the classes among file, colour, size"),
        ("file,label,Label\na.jpg,x,y", "two columns are called label"),
        ("file,label,split\na.jpg,x,holdout", "line 2: the split 'holdout'"),
        ("file,x1st,b,c\na.jpg,1,0,0\nb.jpg,0,1,1\nc.jpg,0,1,2", "line 4: '2' under c is neither 0 nor 1"),
        ("file,label\ngone.jpg,x", "gone.jpg: .* there is no such image"),
        ("file,class,xmin,ymin,xmax\na.jpg,x,1,2,3", "there is no ymax"),
        ("file,class,xmin,ymin,xmax,ymax\na.jpg,x,1,2,3,", "line 2: this box lacks a coordinate"),
        ("file,class,xmin,ymin,xmax,ymax\na.jpg,x,1,2,3,#REF!", "line 2: '#REF!' under ymax is not a number"),
        ('file,class,xmin,ymin,xmax,ymax\na.jpg,x,1,2,"3,500",4', "'3,500' under xmax could be a decimal or thousands"),
        ("file,nose_x,nose_y\na.jpg,1,", "line 2: nose has only one of x and y"),
        ("file,nose_x,nose_y,tail_x\na.jpg,1,2,3", "no column tail_y"),
        ("scorer,a,a\nbodyparts,nose,nose\ncoords,x,x\na.jpg,1,2", "line 3: each body part needs"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_place(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_the_real_tables(shared_data):
    frames = read_dataset(shared_data / "openfield")
    assert (len(frames.samples), frames.mirror) == (116, (0, 2, 1, 3))
    assert marks(by_name(frames)["img0000.png"])["snout"] == (21.521, 265.428)
    table, xml = (read_dataset(shared_data / "raccoon" / part) for part in ("", "annotations"))
    assert {n: s.instances for n, s in by_name(table).items()} == {n: s.instances for n, s in by_name(xml).items()}
    assert sum(sample.split == "test" for sample in table.samples) == 40
    assert "Pascal VOC; the box CSV labels are used" in said(table, "format")


@pytest.mark.parametrize(("other", "taken"), [("holiday", False), ("photos/sock", False), ("photos/hat/new", True)])
def test_a_namesake_stands_in_for_an_image_that_has_gone_only_if_its_folders_agree(tmp_path, other, taken):
    lay_out(tmp_path, "photos/shoe/2.png", "photos/shoe/3.png", f"{other}/1.png")
    write(tmp_path / "labels.csv", "image,label\nphotos/hat/1.png,hat\nphotos/shoe/2.png,a\nphotos/shoe/3.png,b")
    assert ("hat" in read_dataset(tmp_path / "labels.csv").names) == taken
